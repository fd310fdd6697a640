package shaper

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/timer"
)

// run is the life of one runner, as the worker sees it. It belongs to the worker's mutex.
type run struct {
	plan   *plan
	runner *runner
	// reading is set once the route is attached.
	reading Reader
	// lapse is when the first of the rates that were ordered for a time runs out.
	lapse  time.Time
	lapses *time.Timer

	stopped bool
	how     ending
	cancel  context.CancelFunc
}

func (r *run) stop(how ending) {
	if !r.stopped {
		r.stopped, r.how = true, how
		r.cancel()
	}
}

// launch starts a route whose leases the worker holds.
func (w *Worker) launch(patience context.Context, s *slot, p *plan) {
	ctx, cancel := context.WithCancel(context.Background())
	r := newRunner(w.engine, w.site.stores, w.env(w.site, p, w.plans), p, &s.totals)
	r.carriedOut = func(remove func(*control.Orders)) { go w.removeOrder(p.leases[0], remove) }
	if s.listening != nil {
		r.reader, r.lost = s.listening.reader, s.listening.lost
	}
	run, left := &run{plan: p, runner: r, cancel: cancel}, s.left
	s.run, s.listening, s.left = run, nil, nil
	limits := p.limits(w.orders, w.engine.clock.time())
	shared := w.useShared(limits)
	go func() {
		defer cancel()
		err := w.begin(ctx, run, p, limits, shared, left)
		if err == nil {
			left, err = w.carryOn(ctx, patience, run)
		} else {
			_ = r.close(restarts) // nothing was read or spent
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.finished(s, run, left, err)
		w.leaveShared(shared, run.how == lost)
		signal(w.changed)
	}()
}

// begin takes the route over from where NATS says it was left.
func (w *Worker) begin(ctx context.Context, run *run, p *plan, limits []budget.Limit, shared []*sharedAccount, left []Message) error {
	r := run.runner
	own, err := openAccount(ctx, w.engine, r.stores, p.leases[0], slices.DeleteFunc(limits, func(l budget.Limit) bool { return l.Shared }))
	if err != nil {
		return err
	}
	r.accounts = []*account{own}
	for _, s := range shared {
		if <-s.opened; s.err != nil {
			return s.err
		}
		r.accounts = append(r.accounts, s.account)
	}
	first, err := r.restore(ctx, p)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := r.attach(w.settings(run), append(first, left...)); err != nil {
		return err
	}
	run.reading = r.reader
	w.slots[p.ID].problem = nil
	r.log.Info("the route is running here")
	return nil
}

// carryOn reads until the run is stopped or fails, and then stops the runner.
func (w *Worker) carryOn(ctx, patience context.Context, run *run) (left []Message, err error) {
	r := run.runner
	// A stuck worker must not keep renewing its hold on messages that another worker is to send.
	defer context.AfterFunc(w.stuck, func() {
		closing, cancel := context.WithTimeout(context.Background(), closeTimeout)
		defer cancel()
		_ = r.reader.Close(closing)
	})()
	reading, stopReading := context.WithCancel(r.writes)
	defer stopReading()
	read := make(chan struct{})
	go func() {
		defer close(read)
		r.read(reading)
	}()
	select {
	case <-ctx.Done():
	case err = <-r.failed:
	}
	w.mu.Lock()
	run.stop(restarts)
	how := run.how
	w.mu.Unlock()
	if how == moves && r.volatile {
		// The successor has just been told. This gives it time to subscribe.
		timer.Sleep(patience, 250*time.Millisecond)
	}
	if how == ends {
		var cancel context.CancelFunc
		patience, cancel = context.WithTimeout(patience, w.shutdownTimeout())
		defer cancel()
	}
	left = r.stop(patience, how, func(drain bool) {
		if r.volatile && !drain {
			stopReading()
		} else if r.reader.Stop(); !drain {
			stopReading()
		}
		defer time.AfterFunc(closeTimeout, stopReading).Stop()
		<-read
	})
	r.log.Info("the route has stopped here")
	return left, err
}

func (w *Worker) shutdownTimeout() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.config.ShutdownTimeout
}

func (w *Worker) finished(s *slot, run *run, left []Message, err error) {
	r := run.runner
	s.run, s.left = nil, left
	if r.volatile && r.reader != nil && (run.how == restarts || run.reading == nil) {
		s.listening = &listener{plan: run.plan, reader: r.reader, lost: r.lost}
	}
	if err == nil || errors.Is(err, context.Canceled) {
		return
	}
	if s.problem == nil || s.problem.Error() != err.Error() {
		r.log.Error("the route cannot run, and will be tried again", zap.Error(err))
	}
	const pause = 250 * time.Millisecond
	if s.retryAt = time.Now().Add(pause); s.problem != nil {
		s.retryAt = time.Now().Add(4 * pause)
	}
	s.problem = err
	time.AfterFunc(time.Until(s.retryAt), func() { signal(w.changed) })
}

// listener is a core source that is open while its route does not run here.
type listener struct {
	plan   *plan
	reader Reader // nil while it is being opened or closed
	lost   int64
}

// pending reports whether the listener must open or close before p can start.
func (l *listener) pending(p *plan) bool {
	return l != nil && (l.reader == nil || !reflect.DeepEqual(l.plan.Source, p.Source))
}
