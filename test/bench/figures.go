package main

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/stats"
)

func spread(name string, values []float64) []figure {
	return []figure{{"median " + name, percentile(values, 50)}, {"p99 " + name, percentile(values, 99)}}
}

// arrivals returns when each of the row's messages arrived, in µs and in order of time.
func (t *trial) arrivals() []float64 {
	times := make([]float64, t.messages)
	for id := range times {
		at, _ := t.tally.arrival(id)
		times[id] = in(time.Microsecond, at)
	}
	slices.Sort(times)
	return times
}

// pace measures how much of a leaky bucket's rate is used.
func pace(t *trial) ([]figure, error) {
	u, err := drain(t)
	if err != nil {
		return nil, err
	}
	times := t.arrivals()[t.messages/10:]
	perSecond := float64(len(times)-1) / (times[len(times)-1] - times[0]) * 1e6
	return []figure{{"share of the rate, %", 100 * perSecond / float64(t.pace)}, u.figures()[1]}, nil
}

// gaps measures how far the time between two arrivals is from a leaky bucket's interval.
func gaps(t *trial) ([]figure, error) {
	u, err := drain(t)
	if err != nil {
		return nil, err
	}
	times := t.arrivals()[t.messages/10:]
	var errs []float64
	for i := 1; i < len(times); i++ {
		errs = append(errs, math.Abs(times[i]-times[i-1]-1e6/float64(t.pace)))
	}
	return append(spread("error of a gap, µs", errs), u.figures()[1]), nil
}

// timeOne publishes one message, and returns the milliseconds until it arrived.
func (t *trial) timeOne(id, key int) (float64, error) {
	var m nats.Msg
	t.compose(&m, id, key)
	began := t.tally.now()
	if err := t.nc.PublishMsg(&m); err != nil {
		return 0, err
	}
	at, err := t.awaitArrival(id)
	return in(time.Millisecond, at-began), err
}

// awaitArrival returns when a message arrived, once it has.
func (t *trial) awaitArrival(id int) (at time.Duration, err error) {
	err = t.await("one message", func() (ok bool) {
		at, ok = t.tally.arrival(id)
		return ok
	})
	return at, err
}

// timeEach times count messages from the id first on, one at a time and each with a new key.
func (t *trial) timeEach(first, count int) (waits []float64, err error) {
	waits = make([]float64, count)
	for i := 0; i < count && err == nil; i++ {
		waits[i], err = t.timeOne(first+i, first+i)
	}
	return waits, err
}

// latency measures the time from publication to arrival, with nothing waiting.
func latency(t *trial) ([]figure, error) {
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	var waits []float64
	if _, err := t.meter(func() (_ int, err error) {
		waits, err = t.timeEach(0, t.messages)
		return t.messages, err
	}); err != nil {
		return nil, err
	}
	return spread("time to pass, ms", waits), t.finish(t.messages)
}

// idle measures a worker with no traffic, once it has settled.
func idle(t *trial) ([]figure, error) {
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	time.Sleep(2 * time.Second)
	u, err := t.meter(func() (int, error) {
		time.Sleep(8 * time.Second)
		return 0, nil
	})
	if err != nil {
		return nil, err
	}
	// A worker that has stopped working would use no CPU either, so a message must still pass.
	if _, err := t.timeOne(0, 0); err != nil {
		return nil, err
	}
	return []figure{
		{"worker's CPU, % of a core", 100 * in(u.elapsed, u.workerCPU)},
		{"server's CPU, % of a core", 100 * in(u.elapsed, u.serverCPU)},
		u.peak(),
	}, t.finish(1)
}

// startUp measures a worker's first start on a server, where it has all of its stores to create.
func startUp(t *trial) ([]figure, error) {
	if err := t.store(); err != nil {
		return nil, err
	}
	began := t.tally.now()
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	ready := t.tally.now()
	err := t.finish(1)
	first, _ := t.tally.arrival(0)
	return []figure{{"until ready, ms", in(time.Millisecond, ready-began)}, {"until the first call, ms", in(time.Millisecond, first-began)}}, err
}

// backlog measures memory while the start of a backlog is paced out.
func backlog(t *trial) ([]figure, error) {
	if err := t.fill(); err != nil {
		return nil, err
	}
	u, err := t.follow("arrivals", t.arrived, min(t.messages/2, 5*t.pace*t.routes))
	if err != nil {
		return nil, err
	}
	return []figure{u.peak()}, t.stopWorker()
}

// quietKeys is how many messages are sent past a parked backlog.
const quietKeys = 100

// besideParked measures parking one key's backlog, other keys' waits beside it, and a restart on it.
func besideParked(t *trial) ([]figure, error) {
	u, err := t.parkAll()
	if err != nil {
		return nil, err
	}
	waits, err := t.timeEach(t.messages, quietKeys)
	if err == nil {
		err = t.finish(t.keys + quietKeys)
	}
	if err != nil {
		return nil, err
	}
	restart, err := t.restart(t.messages + quietKeys)
	if err != nil {
		return nil, err
	}
	if _, err := t.reach("the backlog to be found again", t.inStatus(func(r stats.Route) int { return int(r.Backlog) }), t.messages-t.keys); err != nil {
		return nil, err
	}
	return slices.Concat(u.figures(), spread("wait of a quiet key, ms", waits), restart), t.finish(t.keys + quietKeys + 1)
}

// manyKeys measures a stored quota for each of very many keys, and a restart on them.
func manyKeys(t *trial) ([]figure, error) {
	u, err := drain(t)
	if err != nil {
		return nil, err
	}
	restart, err := t.restart(t.messages)
	if err != nil {
		return nil, err
	}
	budgets := t.inStatus(func(r stats.Route) int { return r.Limits[0].Budgets })
	return slices.Concat(u.figures(), restart), errors.Join(expect("budgets after a restart", budgets, t.keys+1), t.finish(t.messages+1))
}

// restart starts a worker on what the last one left, and measures it until a new key's message passes.
func (t *trial) restart(id int) ([]figure, error) {
	if err := t.startWorker(); err != nil {
		return nil, err
	}
	took, err := t.timeOne(id, id)
	if err != nil {
		return nil, err
	}
	peak, err := t.worker.PeakMiB()
	return []figure{{"restart, until a new message passes, ms", took}, {"peak memory in the restart, MiB", peak}}, err
}
