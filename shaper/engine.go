package shaper

import (
	"context"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/timer"
)

// engine turns the scheduler's decisions into calls and writes, for all of a worker's routes.
//
// One mutex guards the scheduler, and every runner and account in it. Whoever has news takes the
// mutex with do, which then carries out what is due. Nothing that waits is done under it.
type engine struct {
	clock clock
	// allowed reports whether the worker's leases are valid. Nothing leaves while they are not.
	allowed func() bool

	mu         sync.Mutex
	sched      *schedule.Scheduler
	runners    []*runner // by schedule.Route.Owner; nil where one has left
	work       schedule.Work
	sending    []*Call
	dirty      []*runner // those that have something to flush
	spareItems spares[schedule.Item]
	spareCalls spares[Call]
	timer      *timer.Timer
	wakeAt     schedule.Instant
	lively     bool // there is housekeeping to do soon

	// Senders leave their answers here, since they may not wait for the mutex.
	answersMu sync.Mutex
	answers   []*Call
	taken     []*Call
	news      chan struct{}
	livelier  chan struct{}
}

// clock is NATS's time, as measured once and carried on by the monotonic clock. So workers agree on
// what has been spent, and no step of any clock refills a budget.
type clock struct {
	start time.Time
	at    schedule.Instant
}

func newClock(serverAhead time.Duration) clock {
	now := time.Now()
	return clock{now, schedule.Instant(now.Add(serverAhead).UnixNano())}
}

func (c clock) now() schedule.Instant { return c.at + schedule.Instant(time.Since(c.start)) }
func (c clock) time() time.Time       { return time.Unix(0, int64(c.now())) }

// of returns what the clock said at a time that this process read.
func (c clock) of(t time.Time) time.Time { return time.Unix(0, int64(c.at)+int64(t.Sub(c.start))) }

func newEngine(c clock, t *timer.Timer, allowed func() bool) *engine {
	return &engine{
		clock: c, allowed: allowed, timer: t, wakeAt: schedule.Never, sched: schedule.New(),
		news: make(chan struct{}, 1), livelier: make(chan struct{}, 1),
	}
}

// The intervals of housekeeping. A crash repeats what was settled in the last one.
const (
	livelyTick = 25 * time.Millisecond
	idleTick   = time.Second
)

// run keeps time until ctx ends.
func (e *engine) run(ctx context.Context) {
	defer e.timer.Close()
	var keeper sync.WaitGroup
	defer keeper.Wait()
	keeper.Go(func() { e.keepHouse(ctx) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.news:
			e.poke()
		case <-e.timer.C:
			e.do(func(schedule.Instant) { e.wakeAt = schedule.Never })
		}
	}
}

func (e *engine) keepHouse(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.livelier:
			time.Sleep(livelyTick)
		case <-time.After(idleTick):
		}
		e.mu.Lock()
		e.lively = false
		runners := append([]*runner(nil), e.runners...)
		e.mu.Unlock()
		// The mutex is taken for one route at a time, so that many routes delay no call.
		for _, r := range runners {
			if r != nil {
				r.keepHouse()
			}
		}
	}
}

// liven has housekeeping done soon.
func (e *engine) liven() {
	if !e.lively {
		e.lively = true
		signal(e.livelier)
	}
}

// signal leaves a token in a channel of capacity 1, unless one is there.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// atOnce is how many messages are taken in, or answers heard, before the next step. It bounds how
// long intake holds the mutex, and what a step then works on is still in the processor's cache.
const atOnce = 256

// do runs change under the mutex, and then does what is due.
func (e *engine) do(change func(now schedule.Instant)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := e.clock.now()
	change(now)
	answers := e.takeAnswers()
	for ; len(answers) > atOnce; answers = answers[atOnce:] {
		e.hear(answers[:atOnce], now)
		e.step(false)
	}
	e.hear(answers, now)
	next := e.step(e.allowed())
	if len(e.work.Ended) > 0 {
		// Settling may have freed an ordered line.
		next = e.step(e.allowed())
	}
	e.work.Reset()
	e.arm(next)
}

// poke does what is due.
func (e *engine) poke() { e.do(func(schedule.Instant) {}) }

// step carries out what the scheduler has decided. With send, it first charges the calls that are
// due. The clock is read last, so that they start when they are charged.
func (e *engine) step(send bool) (next schedule.Instant) {
	e.work.Reset()
	next = schedule.Never
	now := e.clock.now()
	if send {
		next = e.sched.Step(now, &e.work)
	} else {
		e.sched.Collect(now, &e.work)
	}
	e.send(e.work.Calls)
	for _, c := range e.work.Connects {
		e.runners[c.First.Route().Owner].connect(c)
	}
	for _, it := range e.work.Ended {
		e.runners[it.Route().Owner].ended(it)
	}
	for _, park := range e.work.Parks {
		e.runners[park.Route.Owner].park(park)
	}
	for _, load := range e.work.Loads {
		e.runners[load.Route.Owner].load(load)
	}
	for _, del := range e.work.Deletes {
		e.runners[del.Route.Owner].deleteRecords(del)
	}
	for _, save := range e.work.Saves {
		e.runners[save.Route.Owner].save(save.State, now)
	}
	for _, r := range e.dirty {
		r.flush()
	}
	clear(e.dirty)
	e.dirty = e.dirty[:0]
	if len(e.work.Ended) > 0 {
		next = min(next, now)
	}
	return next
}

// shortestSleep bounds wake-ups, each of which costs some 20 µs of CPU. Above 10,000 calls a second,
// each releases a few.
const shortestSleep = 100 * time.Microsecond

func (e *engine) arm(next schedule.Instant) {
	if next >= e.wakeAt {
		// An early wake-up is harmless, and cheaper than setting the timer again.
		return
	}
	wait := time.Duration(next - e.clock.now())
	if wait <= 0 {
		signal(e.news)
		return
	}
	e.wakeAt = next
	e.timer.Reset(max(wait, shortestSleep))
}

// add gives a runner its place.
func (e *engine) add(r *runner) {
	for r.route.Owner = 0; r.route.Owner < len(e.runners); r.route.Owner++ {
		if e.runners[r.route.Owner] == nil {
			e.runners[r.route.Owner] = r
			return
		}
	}
	e.runners = append(e.runners, r)
}
