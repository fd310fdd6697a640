//go:build linux

package fault

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// tick is the time between two rounds of publishing.
const tick = 200 * time.Millisecond

// traffic sends a route's messages until ctx ends.
type traffic func(ctx context.Context, p *publisher, route string)

// publisher numbers the messages of a run, and remembers each.
type publisher struct {
	js    jetstream.JetStream
	clock clock
	// listeners are the addresses at which the workers take callers.
	listeners []string

	mu      sync.Mutex
	offered map[int]message
}

// publishAll runs the traffic of every route until ctx ends.
func (p *publisher) publishAll(ctx context.Context) {
	var group sync.WaitGroup
	for _, r := range routes {
		for _, send := range r.traffic {
			group.Go(func() { send(ctx, p, r.name) })
		}
	}
	group.Wait()
}

// offer records a new message, and returns its subject and body. The message counts as published
// only if NATS stores it, so a failure to send it needs no handling.
func (p *publisher) offer(route, key string) (subject string, body []byte) {
	return p.offerMessage(message{Route: route, Key: key})
}

func (p *publisher) offerMessage(m message) (subject string, body []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	m.ID, m.OfferedAt = len(p.offered)+1, p.clock.now()
	p.offered[m.ID] = m
	return "in." + m.line(), strconv.AppendInt(nil, int64(m.ID), 10)
}

// feed publishes a backlog at the start, and then some messages each tick. The nth has key(n).
func feed(backlog, perTick int, key func(n int) string) traffic {
	return func(ctx context.Context, p *publisher, route string) {
		for n, due := 0, backlog; ctx.Err() == nil; time.Sleep(tick) {
			for due += perTick; n < due; n++ {
				_ = p.js.Conn().Publish(p.offer(route, key(n)))
			}
		}
	}
}

func oneKey(key string) func(int) string { return func(int) string { return key } }

// trickle publishes one message a tick. It waits for each ack, so that a frozen server cannot turn
// the messages into a burst.
func trickle(key string) traffic {
	return func(ctx context.Context, p *publisher, route string) {
		for ; ctx.Err() == nil; time.Sleep(tick) {
			attempt, cancel := context.WithTimeout(ctx, 4*time.Second)
			subject, body := p.offer(route, key)
			_, _ = p.js.Publish(attempt, subject, body)
			cancel()
		}
	}
}

// delayed publishes two messages a tick that are due later, one by a time and one by a duration. The
// delays grow with the run, so that a short run ends soon and a long one has messages that are parked.
func delayed(ctx context.Context, p *publisher, route string) {
	for n := 0; ctx.Err() == nil; n++ {
		delay := min(p.clock.now()/4, 75*time.Second) * time.Duration(n*7%11) / 10
		due := p.clock.now() + delay
		for _, sendAt := range []string{p.clock.start.Add(due).Format(time.RFC3339Nano), delay.String()} {
			subject, body := p.offerMessage(message{Route: route, Key: "all", Due: due})
			_ = p.js.Conn().PublishMsg(&nats.Msg{Subject: subject, Data: body, Header: nats.Header{"Send-At": {sendAt}}})
		}
		time.Sleep(tick)
	}
}

// zoned publishes a message a tick for each key of zones, with the name of its zone.
func zoned(ctx context.Context, p *publisher, route string) {
	for ; ctx.Err() == nil; time.Sleep(tick) {
		for key, zone := range zones {
			subject, body := p.offer(route, key)
			_ = p.js.Conn().PublishMsg(&nats.Msg{Subject: subject, Data: body, Header: nats.Header{"Zone": {zone.name}}})
		}
	}
}

// createSource makes the stream that the routes read. It keeps every message, so it is also the
// record of what was published. A second stream takes the filler of a full store.
func createSource(t *testing.T, js jetstream.JetStream) {
	natstest.Until(t, "the source stream", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "IN", Subjects: []string{"in.>"}, Replicas: 3})
		if err == nil {
			_, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "narrow", FilterSubject: "in.ordered.*", MaxAckPending: 100})
		}
		if err == nil {
			_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: "FILLER", Subjects: []string{"filler"}, Replicas: 3})
		}
		return err == nil
	})
}

// createTenants makes the bucket that the route "tenants" looks its rates up in.
func createTenants(t *testing.T, js jetstream.JetStream) {
	natstest.Until(t, "the tenants' bucket", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		bucket, err := js.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "tenants", Replicas: 3})
		for key := 0; key < tenants && err == nil; key++ {
			_, err = bucket.PutString(ctx, strconv.Itoa(key), `{"rate":"`+tenantLimit.rate()+`"}`)
		}
		return err == nil
	})
}

// readAll visits every message of a stream, in order.
func readAll(t *testing.T, js jetstream.JetStream, name string, visit func(id int, header nats.Header, stored time.Time)) {
	stream, err := js.Stream(t.Context(), name)
	natstest.Must(t, err)
	consumer, err := stream.OrderedConsumer(t.Context(), jetstream.OrderedConsumerConfig{})
	natstest.Must(t, err)
	messages, err := consumer.Messages()
	natstest.Must(t, err)
	defer messages.Stop()
	for range stream.CachedInfo().State.Msgs {
		m, err := messages.Next(jetstream.NextMaxWait(natstest.Timeout))
		natstest.Must(t, err)
		id, err := strconv.Atoi(string(m.Data()))
		natstest.Must(t, err)
		about, err := m.Metadata()
		natstest.Must(t, err)
		visit(id, m.Headers(), about.Timestamp)
	}
}
