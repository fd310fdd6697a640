package budget

import (
	"math"
	"math/bits"
	"slices"
	"time"
)

// spendLog is a rough record of when a key has spent, whatever its rule. An algorithm's own state holds
// only what that algorithm needs, which is too little for a rule that looks further back.
//
// Calls share slots, and old slots are merged, so a spend log stays small. Calls in a slot all count as
// made at the last of them, which can only delay others.
type spendLog struct {
	// last and cost are the newest slot, so a key that is used once allocates nothing.
	last Instant
	cost int64
	more *extras
}

// extras is the part of a budget that most keys never need.
type extras struct {
	slots  []slot // all but the newest, oldest first
	former *former
	// refundsFrom is the time of the earliest charge that may still be refunded.
	refundsFrom Instant
	// block is the last credit that a quick rule was given.
	block int64
}

// slot is a cost that was spent no later than at.
type slot struct {
	at   Instant
	cost int64
}

// The most slots in the spend log of one key among many, and in that of a limit without a key.
const (
	keyedSlots   = 24
	keylessSlots = 128
)

// maxTotal is more than any limit allows, and small enough that a spend log's sum cannot overflow.
const maxTotal = 1 << 52

// slotBits makes a slot at most an eighth of a period wide, and for a single budget at most 0.1 s.
func slotBits(period time.Duration, keyed bool) uint8 {
	width := period / 8
	if !keyed {
		width = min(width, 100*time.Millisecond)
	}
	return uint8(bits.Len64(uint64(max(width, time.Millisecond))) - 1)
}

func (h *spendLog) extend() *extras {
	if h.more == nil {
		h.more = &extras{}
	}
	return h.more
}

func (h *spendLog) older() []slot {
	if h.more == nil {
		return nil
	}
	return h.more.slots
}

// all returns a copy of the slots, oldest first.
func (h *spendLog) all() []slot {
	if h.last == 0 {
		return nil
	}
	return append(slices.Clone(h.older()), slot{h.last, h.cost})
}

// since returns what was spent after a time.
func (h *spendLog) since(after Instant) (total int64) {
	for _, s := range h.older() {
		if s.at > after {
			total += s.cost
		}
	}
	if h.last > after {
		total += h.cost
	}
	return total
}

func (h *spendLog) add(at Instant, cost int64, r *Rule) {
	if cost <= 0 {
		return
	}
	if h.last != 0 && at>>r.slotBits > h.last>>r.slotBits {
		more := h.extend()
		if n := len(more.slots); n >= keylessSlots || n >= keyedSlots && r.limiter.Key != "" {
			more.slots = mergeOne(more.slots, at)
		}
		more.slots = append(more.slots, slot{h.last, h.cost})
		h.cost = 0
	}
	h.last, h.cost = max(h.last, at), min(h.cost+min(cost, maxTotal), maxTotal)
}

// mergeOne joins the two neighbouring slots that together are the narrowest for their age.
func mergeOne(slots []slot, now Instant) []slot {
	best, least := 1, math.Inf(1)
	for i := 1; i+1 < len(slots); i++ {
		if blur := float64(slots[i+1].at-slots[i-1].at) / float64(now-slots[i+1].at); blur < least {
			best, least = i, blur
		}
	}
	slots[best+1].cost = min(slots[best+1].cost+slots[best].cost, maxTotal)
	return slices.Delete(slots, best, best+1)
}

// refund takes cost out of the slot that holds a charge.
func (h *spendLog) refund(chargedAt Instant, cost int64) {
	held := &h.cost
	for i, s := range slices.Backward(h.older()) {
		if s.at < chargedAt {
			break
		}
		held = &h.more.slots[i].cost
	}
	*held = max(*held-cost, 0)
}
