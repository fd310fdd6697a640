package budget

import "time"

// watermark is how far a route has read its source. A message up to it is not metered again.
type watermark struct {
	sequence  uint64
	published Instant
	// steps counts the times that publish times have gone back. The true gap across such a step is
	// unknown, so meters start afresh, which can only let more messages in to wait.
	steps int64

	// quiet is a time up to which the source is known to hold nothing more.
	quiet Instant
	// skew is how far the clock that stamps messages has been seen to fall behind. following is set if
	// the last message was new: only a step from such a message is evidence about that clock, as against
	// a move to a stream with an older backlog.
	skew      Instant
	following bool
}

// Observe takes each message that the source gives, and reports whether it is new. Only a new message
// may be passed to Meter.
func (s *Set) Observe(sequence uint64, published Instant) bool {
	w := &s.watermark
	if sequence <= w.sequence && published <= w.published {
		w.following = false
		return false
	}
	if back := w.published - published; back > Instant(time.Second) {
		w.steps++
		if w.following {
			w.skew += back + Instant(time.Second)
		}
	}
	w.sequence, w.published, w.following = sequence, published, true
	return true
}

// ClockShift returns what to add to a publish time so that a step back of the server's clock does not
// age the message. It is not stored, since a worker reads that clock afresh when it starts.
func (s *Set) ClockShift() Instant { return s.watermark.skew }

// capSkew lowers the skew when the clock has caught up: no message was published in the future.
func (w *watermark) capSkew(now Instant) { w.skew = min(w.skew, max(now-w.published, 0)) }

// CaughtUp says that the source had nothing unread at the given time.
func (s *Set) CaughtUp(now Instant) {
	// The slack covers a message that is on its way.
	s.watermark.quiet = now - Instant(5*time.Second)
}

// ReadPast reports whether every message that was published up to a time has been observed.
func (s *Set) ReadPast(at Instant) bool { return s.watermark.metered() > at }

// metered returns the time before which no message is left to meter.
func (w *watermark) metered() Instant { return max(w.published, w.quiet) }
