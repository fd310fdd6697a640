package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/stats"
)

// TOML for the rows with delays and collapsing.
const (
	tomorrow   = `not_before = "{header.Send-At|24h}"`
	collapsing = `collapse = { key = "KEY" }`
)

// delayed measures taking in messages that are due tomorrow, and how late others leave beside them:
// some that are due soon and stay in memory, and some that are due late enough to be parked.
func delayed(t *trial) ([]figure, error) {
	if err := t.fill(); err != nil {
		return nil, err
	}
	u, err := t.follow("messages to be scheduled", t.inStatus(func(r stats.Route) int { return int(r.Scheduled) }), t.messages)
	if err != nil {
		return nil, err
	}
	const each = quietKeys / 2
	soon, err := t.lateness(t.messages, each, time.Second)
	if err != nil {
		return nil, err
	}
	parked, err := t.lateness(t.messages+each, each, 70*time.Second)
	if err != nil {
		return nil, err
	}
	u.peakMiB, err = t.worker.PeakMiB()
	figures := slices.Concat(u.figures(), spread("lateness, ms", soon), spread("lateness after parking, ms", parked))
	return figures, errors.Join(err, t.finish(2*each))
}

// lateness publishes count messages, from the id first on, that come due one after another from a
// delay on. It returns how many milliseconds after its time each arrived.
func (t *trial) lateness(first, count int, delay time.Duration) ([]float64, error) {
	began := t.tally.now()
	due := func(i int) time.Duration { return began + delay + time.Duration(i)*23*time.Millisecond }
	for i := range count {
		m := nats.Msg{Header: nats.Header{"Send-At": {t.tally.epoch.Add(due(i)).Format(time.RFC3339Nano)}}}
		t.compose(&m, first+i, 0)
		if err := t.nc.PublishMsg(&m); err != nil {
			return nil, err
		}
	}
	select {
	case <-time.After(due(count) - t.tally.now()):
	case <-t.ctx.Done():
	}
	late := make([]float64, count)
	for i := range late {
		at, err := t.awaitArrival(first + i)
		if err != nil {
			return nil, err
		}
		if at < due(i) {
			return nil, fmt.Errorf("a message came %v before it was due", due(i)-at)
		}
		late[i] = in(time.Millisecond, at-due(i))
	}
	return late, nil
}

// collapse measures a backlog being superseded behind a limit that lets one message out. It then
// raises the limit, and requires the last message of each key.
func collapse(t *trial) (usage, error) {
	if err := t.fill(); err != nil {
		return usage{}, err
	}
	superseded := t.inStatus(func(r stats.Route) int { return int(r.Totals.Dropped) })
	u, err := t.follow("messages to be superseded", superseded, t.messages-t.keys-1)
	if err == nil {
		_, err = t.shaper("rate", "set", "r0", open)
	}
	for id := t.messages - t.keys; id < t.messages && err == nil; id++ {
		_, err = t.awaitArrival(id)
	}
	if err != nil {
		return u, err
	}
	return u, t.finish(t.keys + 1)
}
