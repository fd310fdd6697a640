package sources

import "sort"

// ackTracker knows, for every message that a Reader has seen, whether it is still held or is finished.
// It must be shown the messages in order, with none left out. Any message up to high that it does not
// hold is then finished, so finished messages take no memory.
type ackTracker struct {
	// past is the mark that the Reader started from, until the Reader is beyond it.
	past mark
	high uint64
	time int64 // none of the messages up to high was stored later

	entries []entry // in order; the finished ones are swept out now and then
	next    int     // the index after the last entry found, since acks mostly come in order
	held    int
	bytes   int
}

type entry struct {
	seq      uint64
	size     uint32
	finished bool
	// split is set if a finished entry just before this entry has been swept out.
	split bool
}

// verdict is what a delivery turns out to be.
type verdict int

const (
	isNew verdict = iota
	isHeld
	isFinished
	isReused // a new message with the sequence of an old one
)

// admit judges a delivery, and holds it if it is new.
func (t *ackTracker) admit(seq uint64, stored int64, size int) verdict {
	if seq <= t.high {
		if stored > t.time {
			return isReused
		}
		if e := t.find(seq); e != nil && !e.finished {
			return isHeld
		}
		return isFinished
	}
	finished := false
	if t.past.covers(seq, stored) {
		finished = !t.past.isOpen(seq)
	} else if t.past.high != 0 {
		t.past = mark{}
	}
	t.advance(seq, stored)
	t.sweep()
	t.entries = append(t.entries, entry{seq: seq, size: uint32(size), finished: finished})
	if finished {
		return isFinished
	}
	t.held++
	t.bytes += size
	return isNew
}

// advance records that every unfinished message up to seq, stored by then, has been admitted.
func (t *ackTracker) advance(seq uint64, stored int64) {
	t.high, t.time = max(t.high, seq), max(t.time, stored)
}

// finish marks seq as finished, and reports whether it was held until now.
func (t *ackTracker) finish(seq uint64) bool {
	e := t.find(seq)
	if e == nil || e.finished {
		return false
	}
	e.finished = true
	t.held--
	t.bytes -= int(e.size)
	return true
}

func (t *ackTracker) find(seq uint64) *entry {
	i := t.next
	if i >= len(t.entries) || t.entries[i].seq != seq {
		i = sort.Search(len(t.entries), func(i int) bool { return t.entries[i].seq >= seq })
		if i == len(t.entries) || t.entries[i].seq != seq {
			return nil
		}
	}
	t.next = i + 1
	return &t.entries[i]
}

// sweep drops the finished entries once they outnumber the held ones. The last entry always stays, so
// that mark can tell whether the next message continues a span.
func (t *ackTracker) sweep() {
	if len(t.entries) < 2*t.held+64 {
		return
	}
	kept, split := t.entries[:0], false
	for i, e := range t.entries {
		if e.finished && i < len(t.entries)-1 {
			split = true
			continue
		}
		e.split, split = e.split || split, false
		kept = append(kept, e)
	}
	t.entries = kept
}

// splitGaps ends a span at every gap in the sequences. It is for messages taken over from another
// Reader, which may have finished the messages in those gaps.
func (t *ackTracker) splitGaps() {
	for i := 1; i < len(t.entries); i++ {
		if t.entries[i].seq > t.entries[i-1].seq+1 {
			t.entries[i].split = true
		}
	}
}

// heldUpTo returns the held sequences that are at most limit, in order.
func (t *ackTracker) heldUpTo(limit uint64) []uint64 {
	var held []uint64
	for _, e := range t.entries {
		if !e.finished && e.seq <= limit {
			held = append(held, e.seq)
		}
	}
	return held
}

// mark returns the tracker's progress, with the identity of base. Held messages with no finished one
// between them make one span, however many messages on other subjects lie in it.
func (t *ackTracker) mark(base mark) mark {
	m := base
	m.high, m.time, m.open = t.high, t.time, nil
	joined := false
	for _, e := range t.entries {
		if !e.finished && joined && !e.split {
			m.open[len(m.open)-1].last = e.seq
		} else if !e.finished {
			m.open = append(m.open, span{e.seq, e.seq})
		}
		joined = !e.finished
	}
	if t.past.high > t.high {
		m.high, m.time = t.past.high, t.past.time
		for _, s := range t.past.open {
			if s.last > t.high {
				m.open = append(m.open, span{max(s.first, t.high+1), s.last})
			}
		}
	}
	return m
}
