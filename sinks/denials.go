package sinks

import (
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/store"
)

// denialLog records the subjects that a server has refused a connection's publishes to. The server
// drops such a message and still answers the flush: the only sign is an error, which the client
// gives to the connection's one handler. So all the senders on a connection share one
// denialLog, which stands in front of that handler while any sender is open.
type denialLog struct {
	conn  *nats.Conn
	next  nats.ErrHandler
	users int // guarded by watched

	mu       sync.Mutex
	handled  error // the connection's last error, once it has been recorded
	latest   time.Time
	pruned   time.Time
	subjects map[string]time.Time
}

var watched = struct {
	sync.Mutex
	conns map[*nats.Conn]*denialLog
}{conns: map[*nats.Conn]*denialLog{}}

func watchDenials(conn *nats.Conn) *denialLog {
	watched.Lock()
	defer watched.Unlock()
	d := watched.conns[conn]
	if d == nil {
		d = &denialLog{conn: conn, next: conn.ErrorHandler(), handled: conn.LastError(), subjects: map[string]time.Time{}}
		watched.conns[conn] = d
		conn.SetErrorHandler(func(conn *nats.Conn, sub *nats.Subscription, err error) {
			d.record(err)
			if d.next != nil {
				d.next(conn, sub, err)
			}
		})
	}
	d.users++
	return d
}

func (d *denialLog) close() {
	watched.Lock()
	defer watched.Unlock()
	d.users--
	if d.users == 0 {
		d.conn.SetErrorHandler(d.next)
		delete(watched.conns, d.conn)
	}
}

func (d *denialLog) record(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.handled = err
	denial := store.ParseDenial(d.conn, err)
	if denial == nil || denial.Subscribing {
		return
	}
	d.latest = time.Now()
	d.subjects[denial.Subject] = d.latest
	if old := d.latest.Add(-3 * confirmTimeout); d.pruned.Before(old) {
		maps.DeleteFunc(d.subjects, func(_ string, at time.Time) bool { return at.Before(old) })
		d.pruned = d.latest
	}
}

// catchUp waits until the handler, which runs on a goroutine of its own, has been given every error
// that the connection has read. The wait is bounded, since the handler is not told of every kind
// of error.
func (d *denialLog) catchUp() {
	for waited := 0; ; waited++ {
		last := d.conn.LastError()
		d.mu.Lock()
		handled := d.handled
		d.mu.Unlock()
		if last == nil || errors.Is(last, handled) {
			return
		}
		if waited == 1000 {
			d.record(last)
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// anySince reports whether any subject has been refused since the given time.
func (d *denialLog) anySince(since time.Time) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.latest.Before(since)
}

// deniedSince reports whether subject has been refused since the given time.
func (d *denialLog) deniedSince(subject string, since time.Time) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.subjects[subject].Before(since)
}
