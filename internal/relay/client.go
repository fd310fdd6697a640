package relay

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/schedule"
)

// nearby is the delay below which two workers count as being in one place.
const nearby = 2 * time.Millisecond

// Client is a session with a route's holder.
type Client struct {
	*stream[Request, Reply]

	// Rules are the holder's.
	Rules Rules

	grants atomic.Uint64 // counts the grants that have been handled
	delay  atomic.Int64
}

// Dial starts a session with the worker that serves a subject. [Client.Run] must follow.
func Dial(ctx context.Context, conn *nats.Conn, subject string, now func() schedule.Instant) (*Client, error) {
	ctx, cancel := context.WithTimeout(ctx, maxSilence/2)
	defer cancel()
	m, err := conn.RequestWithContext(ctx, subject, nil)
	if err != nil {
		return nil, err
	}
	var w welcome
	if json.Unmarshal(m.Data, &w) != nil || w.Version != version {
		return nil, fmt.Errorf("the route's holder does not speak version %d of the protocol between workers", version)
	}
	s, err := newStream[Request, Reply](conn, fromHolder(subject, w.Session), toHolder(subject, w.Session), now)
	if err != nil {
		return nil, err
	}
	return &Client{stream: s, Rules: w.Rules}, nil
}

// Run passes on the holder's replies until the session ends, and returns why it ended. freeConnections gives the
// number of calls that this worker could start at once. For a Grant, handle must take one of those connections
// before it returns.
func (c *Client) Run(freeConnections func() int, handle func(*Reply)) error {
	var writer sync.WaitGroup
	defer writer.Wait()
	c.flushSoon()
	writer.Go(func() {
		c.write(func(s *Stamp) {
			// The grants are read first, so a connection that is taken meanwhile is not counted twice.
			s.Credit = c.grants.Load()
			s.Credit += uint64(freeConnections())
			s.Delay = time.Duration(c.delay.Load())
		})
	})
	var clocks clockComparison
	return c.read(func(f *frame[Reply], at schedule.Instant) {
		shift, delay := clocks.add(f.Stamp, at)
		if c.delay.Swap(int64(delay)) == 0 && delay > 0 {
			c.flushSoon() // Until the holder knows the delay, its grants arrive late.
		}
		for i := range f.Items {
			reply := &f.Items[i]
			reply.Start, reply.Latest = reply.Start+shift, reply.Latest+shift
			handle(reply)
			if reply.Kind == Grant {
				c.grants.Add(1)
			}
		}
	})
}

// clockComparison relates the holder's clock to this worker's.
type clockComparison struct {
	// transit is a frame's arrival time minus its Sent, which is the difference between the clocks plus the
	// frame's time on the way.
	transit, roundTrip recentMinimum
}

// add takes the stamp of a frame that arrived at the given time. It returns what to add to a time on
// the holder's clock, and how long a frame that is not held up takes to arrive.
func (c *clockComparison) add(s Stamp, at schedule.Instant) (shift schedule.Instant, delay time.Duration) {
	delay = time.Duration(c.roundTrip.add(at-s.Echo, at) / 2)
	if delay < nearby {
		delay = 0
	}
	return c.transit.add(at-s.Sent, at) - schedule.Instant(delay), delay
}

// recentMinimum is the least value of the last five to ten seconds. It forgets because clocks drift.
type recentMinimum struct {
	current, previous schedule.Instant
	until             schedule.Instant // when current becomes previous
}

func (r *recentMinimum) add(value, now schedule.Instant) schedule.Instant {
	if r.until == 0 {
		r.current = value
	}
	if now >= r.until {
		r.previous, r.current, r.until = r.current, value, now+schedule.Instant(5*time.Second)
	}
	r.current = min(r.current, value)
	return min(r.current, r.previous)
}
