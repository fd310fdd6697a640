package main

import (
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/stats"
)

// meter returns what the worker and the server use while work runs. work returns the number of
// messages that it covered. This is also the stretch that -profile records.
func (t *trial) meter(work func() (int, error)) (usage, error) {
	if err := t.profiler.tell("start"); err != nil {
		return usage{}, err
	}
	worker0, server0, startErr := t.cpu()
	began := time.Now()
	messages, err := work()
	if err != nil {
		return usage{}, err
	}
	elapsed := time.Since(began)
	worker1, server1, endErr := t.cpu()
	peak, peakErr := t.worker.PeakMiB()
	return usage{messages, elapsed, worker1 - worker0, server1 - server0, peak}, errors.Join(startErr, endErr, peakErr, t.profiler.tell("stop"))
}

func (t *trial) cpu() (worker, server time.Duration, err error) {
	worker, workerErr := t.worker.CPU()
	server, serverErr := t.server.CPU()
	return worker, server, errors.Join(workerErr, serverErr)
}

// follow meters a count up to total. It leaves out the first tenth, in which the worker starts.
func (t *trial) follow(what string, count counter, total int) (usage, error) {
	from, err := t.reach(what, count, total/10)
	if err != nil {
		return usage{}, err
	}
	if from >= total {
		return usage{}, errors.New("the messages are too few to time: raise -scale")
	}
	return t.meter(func() (int, error) {
		to, err := t.reach(what, count, total)
		return to - from, err
	})
}

// drain measures all of the row's messages going to the sink.
func drain(t *trial) (usage, error) {
	begin, count := t.fill, t.arrived
	if t.core {
		begin, count = t.startReadyWorker, t.feed()
	}
	if err := begin(); err != nil {
		return usage{}, err
	}
	u, err := t.follow("arrivals", count, t.messages)
	if err != nil {
		return u, err
	}
	if t.refuseEvery > 0 && t.tally.refused.Load() == 0 {
		return u, errors.New("no call was refused")
	}
	return u, t.finish(t.messages)
}

// feed counts arrivals, and each time publishes enough to keep a core source busy but not to
// overflow it.
func (t *trial) feed() counter {
	const ahead = 16_000
	var m nats.Msg
	next := 0
	return func() (int, error) {
		arrived, err := t.arrived()
		for ; err == nil && next < min(arrived+ahead, t.messages); next++ {
			t.compose(&m, next, next%t.keys)
			err = t.nc.PublishMsg(&m)
		}
		if err != nil {
			return 0, err
		}
		return t.arrived()
	}
}

func (t *trial) received() counter {
	return t.inStatus(func(r stats.Route) int { return int(r.Totals.Received) })
}

// parkAll fills the source, and waits until the worker has taken all of it and parked most.
func (t *trial) parkAll() (usage, error) {
	if err := t.fill(); err != nil {
		return usage{}, err
	}
	u, err := t.follow("the backlog to be taken", t.received(), t.messages)
	if err == nil {
		_, err = t.reach("parking", t.inStatus(func(r stats.Route) int { return int(r.Parked) }), t.messages/2)
	}
	return u, err
}

func park(t *trial) (usage, error) {
	u, err := t.parkAll()
	if err != nil {
		return u, err
	}
	return u, errors.Join(expect("messages taken", t.received(), t.messages), t.finish(t.keys))
}

// readBack raises the limit over a parked backlog.
func readBack(t *trial) (usage, error) {
	if _, err := t.parkAll(); err != nil {
		return usage{}, err
	}
	return t.release(t.keys, "rate", "set", "r0", open)
}

// release meters a command and the arrival of the messages that the command lets go. before is the
// number of messages that had arrived already. The command's CPU counts as the worker's.
func (t *trial) release(before int, args ...string) (usage, error) {
	var commandCPU time.Duration
	u, err := t.meter(func() (n int, err error) {
		if commandCPU, err = t.shaper(args...); err == nil {
			n, err = t.reach("arrivals", t.arrived, t.messages)
		}
		return n - before, err
	})
	if err != nil {
		return u, err
	}
	u.workerCPU += commandCPU
	return u, t.finish(t.messages)
}

// flood measures the overflow of every message but the first. count says how many have overflowed.
func (t *trial) flood(what string, count counter) (usage, error) {
	if err := t.fill(); err != nil {
		return usage{}, err
	}
	u, err := t.follow(what, count, t.messages-1)
	if err != nil {
		return u, err
	}
	return u, errors.Join(expect(what, count, t.messages-1), t.finish(1))
}

func dropFlood(t *trial) (usage, error) {
	return t.flood("drops", t.inStatus(func(r stats.Route) int { return int(r.Totals.Dropped) }))
}

func deadLetterFlood(t *trial) (usage, error) {
	return t.flood("dead letters", t.inStream("SHAPER_DEAD"))
}

// replay measures dead letters going from their stream to the sink, by way of "dlq replay".
func replay(t *trial) (usage, error) {
	if _, err := deadLetterFlood(t); err != nil {
		return usage{}, err
	}
	t.limits = openLimit
	if err := t.startReadyWorker(); err != nil {
		return usage{}, err
	}
	u, err := t.release(1, "dlq", "replay", "--route", "r0")
	if err != nil {
		return u, err
	}
	return u, expect("dead letters left", t.inStream("SHAPER_DEAD"), 0)
}
