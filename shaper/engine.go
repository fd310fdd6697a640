package shaper

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/history"
	"github.com/shaper/shaper/internal/timer"
)

// engine carries out the scheduler's decisions, for all of a worker's routes.
//
// One mutex guards the scheduler, and the runners and state writers that feed it. Whichever goroutine has
// news calls do, which takes the mutex and then starts whatever has become due. Nothing that can block
// runs under the mutex: a request to NATS goes through [runner.startTaskLocked].
type engine struct {
	clock clock
	// allowed reports whether the worker's leases are valid. No call starts while they are not.
	allowed func() bool
	// wake asks the goroutine in run for a step, and maintainSoon asks for maintenance.
	wake, maintainSoon chan struct{}

	mu             sync.Mutex
	sched          *schedule.Scheduler
	runners        []*runner // by schedule.Route.Owner; nil where a runner has left
	dirty          []*runner // those whose settlers have something to flush
	work           schedule.Work
	sending        []*Call
	takenAnswers   []*Call
	freeItems      freeList[schedule.Item]
	freeCalls      freeList[Call]
	timer          *timer.Timer
	now            schedule.Instant // when the clock was last read for a step
	wakeAt         schedule.Instant // when timer fires
	maintenanceDue bool
	history        *history.Recorder // nil if there is no JetStream

	answersMu sync.Mutex
	answers   []*Call // the calls that Senders have answered since the last step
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

// restamp converts the publish time of a core message, which this process read from its own wall clock.
func (c clock) restamp(m *Message) {
	m.Published = time.Unix(0, int64(c.at)+int64(m.Published.Sub(c.start)))
}

func newEngine(c clock, t *timer.Timer, allowed func() bool) *engine {
	return &engine{
		clock: c, allowed: allowed, timer: t, wakeAt: schedule.Never, sched: schedule.New(),
		wake: make(chan struct{}, 1), maintainSoon: make(chan struct{}, 1),
	}
}

// run takes the steps that timers and answers call for, until ctx ends.
func (e *engine) run(ctx context.Context) {
	defer e.timer.Close()
	var maintenance sync.WaitGroup
	defer maintenance.Wait()
	maintenance.Go(func() { e.maintainRoutes(ctx) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.wake:
			e.poke()
		case <-e.timer.C:
			e.do(func(schedule.Instant) { e.wakeAt = schedule.Never })
		}
	}
}

// signal leaves a token in a channel of capacity 1, unless one is there.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// stepSize is how many messages or answers are taken in before the next step. It bounds how long intake
// holds the mutex, and keeps what a step works on in the processor's cache.
const stepSize = 256

// do runs change under the mutex, and then does what is due.
func (e *engine) do(change func(now schedule.Instant)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := e.clock.now()
	e.now = now
	change(now)
	answers := e.takeAnswersLocked()
	for ; len(answers) > stepSize; answers = answers[stepSize:] {
		e.endCallsLocked(answers[:stepSize], now)
		e.stepLocked(false)
	}
	e.endCallsLocked(answers, now)
	next := e.stepLocked(e.allowed())
	if len(e.work.Ended) > 0 {
		// Settling may have freed an ordered line.
		next = e.stepLocked(e.allowed())
	}
	e.work.Reset()
	e.armLocked(next)
}

// poke does what is due.
func (e *engine) poke() { e.do(func(schedule.Instant) {}) }

// stepLocked carries out what the scheduler has decided. With send, it first charges the calls that are
// due. The clock is read last, so that the calls start when they are charged.
func (e *engine) stepLocked(send bool) (next schedule.Instant) {
	e.work.Reset()
	next = schedule.Never
	now := e.clock.now()
	e.now = now
	if send {
		next = e.sched.Step(now, &e.work)
	} else {
		e.sched.Collect(now, &e.work)
	}
	e.sendLocked(e.work.Calls)
	for _, c := range e.work.Connects {
		e.runners[c.First.Route().Owner].connectLocked(c)
	}
	for _, it := range e.work.Ended {
		e.runners[it.Route().Owner].settler.addLocked(it)
	}
	for _, park := range e.work.Parks {
		e.runners[park.Route.Owner].parker.parkLocked(park)
	}
	for _, load := range e.work.Loads {
		e.runners[load.Route.Owner].parker.loadLocked(load)
	}
	for _, del := range e.work.Deletes {
		e.runners[del.Route.Owner].parker.deleteLocked(del)
	}
	for _, save := range e.work.Saves {
		e.runners[save.Route.Owner].saveLocked(save.State, now)
	}
	for _, r := range e.dirty {
		r.dirty, r.active = false, true
		r.settler.flushLocked()
		e.scheduleMaintenanceLocked()
	}
	clear(e.dirty)
	e.dirty = e.dirty[:0]
	if len(e.work.Ended) > 0 {
		next = min(next, now)
	}
	return next
}

// shortestSleep bounds wake-ups, each of which costs some 20 µs of CPU, where many lines are due at different times.
const shortestSleep = 100 * time.Microsecond

// armLocked has the next step taken at the given time.
func (e *engine) armLocked(next schedule.Instant) {
	if next >= e.wakeAt {
		// An early wake-up is harmless, and cheaper than setting the timer again.
		return
	}
	wait := time.Duration(next - e.clock.now())
	if wait <= 0 {
		signal(e.wake)
		return
	}
	e.wakeAt = next
	e.timer.Reset(max(wait, shortestSleep))
}

// addLocked enters a runner under a free Owner number.
func (e *engine) addLocked(r *runner) {
	owner := slices.Index(e.runners, nil)
	if owner < 0 {
		owner = len(e.runners)
		e.runners = append(e.runners, nil)
	}
	r.route.Owner, e.runners[owner] = owner, r
}

// await calls ready under the mutex until it returns true, and reports false if ctx ends first. It polls,
// so it is only for stopping and other rare waits.
func (e *engine) await(ctx context.Context, ready func(now schedule.Instant) bool) (ok bool) {
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		e.do(func(now schedule.Instant) { ok = ready(now) })
		if ok || !timer.Sleep(ctx, pause) {
			return ok
		}
	}
}
