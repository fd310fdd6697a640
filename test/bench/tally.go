package main

import (
	"bytes"
	"strconv"
	"sync/atomic"
	"time"
)

// tally records which messages reached a receiver, and when.
type tally struct {
	epoch time.Time
	// arrivals has, for each id, the time since epoch: zero until it comes, and negative once refused.
	arrivals    []atomic.Int64
	refuseEvery int
	// answerAfter is how long the HTTP/1.1 API takes over each call.
	answerAfter time.Duration
	// An unexpected arrival is a repeat, or a body that was never published.
	accepted, refused, unexpected atomic.Int64
}

func newTally(ids, refuseEvery int) *tally {
	return &tally{epoch: time.Now(), arrivals: make([]atomic.Int64, ids), refuseEvery: refuseEvery}
}

func (t *tally) now() time.Duration { return time.Since(t.epoch) }

// take records a message, or a JSON array of them, and reports whether it is accepted.
func (t *tally) take(body []byte) bool {
	if !bytes.HasPrefix(body, []byte("[")) {
		return t.takeOne(bytes.TrimPrefix(body, []byte(idPrefix)))
	}
	accepted := true
	for _, message := range bytes.Split(body, []byte(idPrefix))[1:] {
		accepted = t.takeOne(message) && accepted
	}
	return accepted
}

// takeOne takes a body from its id on.
func (t *tally) takeOne(rest []byte) bool {
	digits, _, _ := bytes.Cut(rest, []byte(","))
	id, ok := number(digits)
	switch {
	case !ok || id >= len(t.arrivals):
		t.unexpected.Add(1)
	case t.refuseEvery > 0 && id%t.refuseEvery == 0 && t.arrivals[id].CompareAndSwap(0, -1):
		t.refused.Add(1)
		return false
	case t.arrivals[id].Swap(int64(t.now())) > 0:
		t.unexpected.Add(1)
	default:
		t.accepted.Add(1)
	}
	return true
}

// arrival returns when a message was accepted, if it was.
func (t *tally) arrival(id int) (time.Duration, bool) {
	at := time.Duration(t.arrivals[id].Load())
	return at, at > 0
}

func (t *tally) count() (int, error) { return int(t.accepted.Load()), nil }

func number(digits []byte) (int, bool) {
	n, err := strconv.Atoi(string(digits))
	return n, err == nil && n >= 0
}
