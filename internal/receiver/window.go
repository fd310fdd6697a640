package receiver

import "time"

const (
	firstRouteWindow = 64
	firstLineWindow  = 8
	// unusedWindowLife is how long a window that is mostly empty keeps its size.
	unusedWindowLife = time.Minute
	// busyRate is the calls a second from which the worker's own processors may be what slows them.
	busyRate = 2000
	// busyRound is the least that a round lasts at busyRate. A shorter one would mostly show what else the
	// processors were doing just then.
	busyRound = Instant(25 * time.Millisecond)
)

// window finds how many calls a receiver can work on at once. It doubles while calls that found it
// nearly full come back no slower than they did at half the size. A receiver that only queues the
// further calls takes twice as long over each, and the window then goes back, and tries again later.
//
// A round is the first few of those calls to be answered. They are the quickest of their kind, so their
// times show a queue well, and hardly show how much the work of one call varies. At thousands of calls a
// second, a round goes on for a little longer.
type window struct {
	size int
	// resizedAt is when the size last changed. Calls from before say nothing about the present size.
	resizedAt Instant
	filledAt  Instant

	// The present round began at roundAt, and has had samples answers, which took total together.
	roundAt Instant
	samples int
	total   Instant
	// successes and timeouts count the answers of late. Both are halved as they grow.
	successes, timeouts int

	// baseline is the mean time of the round that led to the last doubling, or zero after a halving.
	baseline Instant
	// setbacks counts the doublings in a row that were taken back. The next is not before growAt.
	setbacks uint8
	growAt   Instant
	// rechecked is the size whose doubling is being tried again, with no wait, or zero.
	rechecked int
}

// start takes a call that brings the number in flight to calls, and reports whether the window is
// nearly full.
func (w *window) start(calls, least int, now Instant) bool {
	switch {
	case calls > w.size/4:
		w.filledAt = now
	case w.size > least && now-w.filledAt > Instant(unusedWindowLife):
		w.resize(w.size/2, 0, now)
	}
	return calls >= w.size-w.size/8
}

// succeeded takes the answer to a call. filled says that the call found the window nearly full.
func (w *window) succeeded(c Call, filled bool, least, most int, now Instant) {
	w.successes++
	if w.successes > max(w.size, 256) {
		w.successes, w.timeouts = w.successes/2, w.timeouts/2
	}
	if !filled || c.Started < w.resizedAt {
		return
	}
	if w.samples == 0 {
		w.roundAt = now
	}
	w.samples++
	w.total += now - c.Started
	mean := max(w.total/Instant(w.samples), 1)
	if w.samples < min(w.size/8, 8) || w.busy(mean) && now-w.roundAt < busyRound {
		return
	}
	w.samples, w.total = 0, 0
	w.endRound(mean, least, most, now)
}

// endRound judges the last doubling by the mean time of a round's calls, and may try another.
func (w *window) endRound(mean Instant, least, most int, now Instant) {
	// A few quick calls say little, so their round is allowed a millisecond of noise.
	noise := Instant(time.Millisecond)
	if w.busy(mean) {
		noise = 0
	}
	if w.baseline > 0 && mean > w.baseline*7/5+noise {
		w.takeBack(mean, least, now)
		return
	}
	if w.baseline > 0 && w.size > w.rechecked {
		w.setbacks = 0
	}
	w.baseline = 0
	if w.size >= w.rechecked {
		w.rechecked = 0
	}
	if w.rechecked > 0 || now >= w.growAt && w.size < most {
		w.resize(2*w.size, mean, now)
	}
}

// takeBack undoes a doubling after which calls took mean, which is too long.
func (w *window) takeBack(mean Instant, least int, now Instant) {
	round := mean
	if w.busy(mean) {
		round += busyRound
	}
	size := max(w.size/2, least)
	w.rechecked = 0
	switch {
	case w.setbacks == 0 && now-w.resizedAt > 4*round:
		// The baseline is old, and may be of other keys. The size stands until it is measured again.
		size = w.size
	case w.setbacks > 0 && w.busy(mean) && mean < busyRound:
		// Quick calls have many rounds, so sooner or later a doubling passes by chance. The doubling
		// before this one is therefore tried again, which takes only two rounds.
		size, w.rechecked = max(size/2, least), size
	}
	w.setbacks = min(w.setbacks+1, 5)
	w.growAt = max(w.growAt, now+round<<w.setbacks)
	w.resize(size, 0, now)
}

// busy reports whether a full window of calls that take mean makes more than busyRate.
func (w *window) busy(mean Instant) bool {
	return float64(w.size) > busyRate*time.Duration(mean).Seconds()
}

// timedOut takes a call that failed after a long time. While over a tenth of the calls do, the window
// halves once for each timeout's length, and does not grow.
func (w *window) timedOut(c Call, least int, now Instant) {
	w.timeouts++
	if w.timeouts < 4 || w.timeouts*9 <= w.successes {
		return
	}
	w.growAt = now + 2*(now-c.Started)
	w.rechecked = 0
	if c.Started >= w.resizedAt {
		w.resize(max(w.size/2, least), 0, now)
	}
}

func (w *window) resize(size int, baseline, now Instant) {
	w.size, w.baseline, w.resizedAt, w.filledAt = size, baseline, now, now
	w.samples, w.total = 0, 0
}
