package sources

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	pullMessages = 4096
	// A pull for many messages expires well before the route's lease can, and a pull that waits longer
	// asks for one message. So a frozen worker can take at most one message from its successor.
	busyExpiry = time.Second
	idleExpiry = 30 * time.Second
	// pullGrace is how late the end of a pull may be before it counts as lost.
	pullGrace = 3 * time.Second
)

// pull is a request for messages. A Reader has one out at a time, and the messages in its window keep
// the worker busy during the round trip between two pulls.
type pull struct {
	reply    string
	number   int
	left     int // messages that may still come
	bytes    int // likewise; 0 if there is no bound
	expected int // the bytes that it was likely to bring, when it was sent
	received int
	single   bool // it asks for one message of any size
	deadline time.Time
}

func (p *pull) done() bool { return p.left <= 0 }

func (p *pull) count(size int) {
	p.received++
	p.left--
	if p.bytes == size {
		p.left = 0 // The server sends no status for a pull whose bytes it has filled exactly.
	}
	p.bytes -= size
}

// answer takes a status from the server, and returns what is wrong, if anything.
func (p *pull) answer(m *nats.Msg) (problem string) {
	status, text := m.Header.Get("Status"), m.Header.Get("Description")
	switch {
	case status == "408", strings.Contains(text, "Exceeds MaxBytes"), text == "Batch Completed":
		// In a cluster the status can overtake deliveries, so only what was never sent is written off.
		if unsent, _ := strconv.Atoi(m.Header.Get("Nats-Pending-Messages")); m.Subject == p.reply {
			p.left -= unsent
		}
		return ""
	case status == "503":
		return "the consumer does not answer"
	default:
		return "the server ended a request for messages: " + status + " " + text
	}
}

// nextPullLocked starts a pull for at most so many messages and bytes. It returns the function that
// sends the pull, which is called without mu.
//
// After a pull that brought nothing, the route is idle or its next message is too large. Either way
// the next pull asks for one message of any size, and only that pull lasts for all of wait.
func (r *streamReader) nextPullLocked(messages, bytes int, wait time.Duration) func() error {
	p := pull{number: r.pull.number + 1, single: r.pull.received == 0, left: 1}
	expiry := wait
	if !p.single {
		p.left = atMost(min(messages, pullMessages), r.config.MaxRequestBatch)
		p.bytes = atMost(min(bytes, r.reportMemoryLocked()), r.config.MaxRequestMaxBytes)
		likely := int64(p.left)
		if r.staged == nil {
			likely = min(likely, r.losses.pending)
		}
		p.expected = int(min(int64(p.bytes), likely*int64(r.lastSize)))
		expiry = min(wait, busyExpiry)
	}
	expiry = atMost(expiry, r.config.MaxRequestExpires)
	p.reply = strings.TrimSuffix(r.sub.Subject, "*") + strconv.Itoa(p.number)
	p.deadline = time.Now().Add(expiry + pullGrace)
	r.pull = p
	r.reportMemoryLocked()
	return func() error {
		body := fmt.Appendf(nil, `{"batch":%d,"max_bytes":%d,"expires":%d}`, p.left, p.bytes, expiry)
		return r.conn.PublishRequest(r.pullSubject(), p.reply, body)
	}
}

// reportMemoryLocked tells the worker's pool what the Reader uses, and updates windowBytes. It returns
// the most bytes that a pull may ask for.
func (r *streamReader) reportMemoryLocked() (pullBytes int) {
	now := usage{held: r.tracker.bytes}
	if !r.pull.done() {
		now.inTransit = r.pull.expected
	}
	window, pullBytes := r.memory.report(now)
	if r.pull.done() {
		r.windowBytes = window // It stays as it is during a pull, which was sized to fit it.
	}
	return pullBytes
}

func (r *streamReader) pullSubject() string {
	return r.space.API("CONSUMER.MSG.NEXT." + r.stream + "." + r.name)
}

// listen moves to a new inbox, which ends the pull that is out, and expects the delivery after last.
func (r *streamReader) listen(last uint64) error {
	sub, err := r.conn.Subscribe(r.conn.NewInbox()+".*", r.receive)
	if err != nil {
		return err
	}
	err = sub.SetPendingLimits(-1, -1) // Pulls bound what can arrive.
	r.mu.Lock()
	old := sub
	if r.end == nil {
		old, r.sub = r.sub, sub
	}
	r.pull, r.delivery, r.outOfStep = pull{}, last, false
	r.mu.Unlock()
	unsubscribe(old)
	return err
}
