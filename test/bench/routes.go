package main

import (
	"errors"
	"time"

	"github.com/nats-io/nats.go"
)

// routesCalledSince counts the routes from which a message has arrived since a time.
func (t *trial) routesCalledSince(since time.Duration) counter {
	return func() (routes int, _ error) {
		for route := range t.routes {
			for id := route; id < t.messages; id += t.routes {
				if at, _ := t.tally.arrival(id); at > since {
					routes++
					break
				}
			}
		}
		return routes, nil
	}
}

// takeover kills a worker whose routes all have backlogs, and measures how long a new worker takes
// until every route sends again. That includes the wait for the old leases to lapse.
func takeover(t *trial) ([]figure, error) {
	if err := t.fill(); err != nil {
		return nil, err
	}
	if _, err := t.reach("every route to send", t.routesCalledSince(0), t.routes); err != nil {
		return nil, err
	}
	time.Sleep(5 * time.Second) // The worker reads as far ahead as it will.
	killed := t.tally.now()
	t.worker.Kill()
	if err := t.startWorker(); err != nil {
		return nil, err
	}
	// The dead worker's last calls arrive within a second, and no lease lapses so soon.
	if _, err := t.reach("every route to send again", t.routesCalledSince(killed+time.Second), t.routes); err != nil {
		return nil, err
	}
	took := t.tally.now() - killed
	peak, err := t.worker.PeakMiB()
	return []figure{{"until every route sends again, s", took.Seconds()}, {"peak memory, MiB", peak}}, errors.Join(err, t.worker.Stop())
}

// startEmbedded measures a first start on the embedded server, and then passes a message through each route.
func startEmbedded(t *trial) ([]figure, error) {
	began := t.tally.now()
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	ready := t.tally.now()
	if err := t.connect(); err != nil {
		return nil, err
	}
	var m nats.Msg
	for id := range t.routes {
		t.compose(&m, id, 0)
		if _, err := t.js.PublishMsg(t.ctx, &m); err != nil {
			return nil, err
		}
	}
	if _, err := t.reach("arrivals", t.arrived, t.routes); err != nil {
		return nil, err
	}
	passed := t.tally.now()
	peak, err := t.worker.PeakMiB()
	return []figure{
		{"until ready, s", (ready - began).Seconds()},
		{"until every route has sent, s", (passed - began).Seconds()},
		{"peak memory with the server, MiB", peak},
	}, errors.Join(err, t.worker.Stop(), expect("arrivals", t.arrived, t.routes))
}
