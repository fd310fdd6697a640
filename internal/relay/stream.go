package relay

import (
	"bufio"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/schedule"
)

const (
	// heartbeatEvery is the longest that a side of a session stays silent. After maxSilence, the other side ends
	// the session.
	heartbeatEvery = 250 * time.Millisecond
	maxSilence     = 2 * time.Second
	// maxChunk bounds one NATS message.
	maxChunk = 64 << 10
)

var (
	errGap    = errors.New("a message between two workers was lost")
	errClosed = errors.New("the other worker ended the session")
)

// pipe is a byte stream in each direction over core NATS. Its messages are numbered, so it fails
// rather than skip one. It takes one reader and one writer.
type pipe struct {
	conn          *nats.Conn
	in            *nats.Subscription
	out           string
	written, read uint32
	chunk, unread []byte
}

func (p *pipe) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, int(min(maxChunk, max(p.conn.MaxPayload()/2, 1)))) {
		p.written++
		p.chunk = append(binary.BigEndian.AppendUint32(p.chunk[:0], p.written), piece...)
		if err := p.conn.Publish(p.out, p.chunk); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

func (p *pipe) Read(buf []byte) (int, error) {
	if len(p.unread) == 0 {
		m, err := p.in.NextMsg(maxSilence)
		if err != nil {
			return 0, err
		}
		p.read++
		if len(m.Data) < 4 || binary.BigEndian.Uint32(m.Data) != p.read {
			return 0, errGap
		}
		p.unread = m.Data[4:]
	}
	n := copy(buf, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// Stamp is what a frame says besides its requests or replies.
type Stamp struct {
	// Sent is on the sender's clock. Echo is the Sent of the last frame that the sender received, plus the time
	// since that frame arrived, so the other side can work out the round trip.
	Sent, Echo schedule.Instant
	// Delay is how long the holder's frames usually take to arrive.
	Delay time.Duration
	// Credit is how many grants, counted from the start of the session, the worker has connections for.
	Credit uint64
	// Last ends the session.
	Last bool
}

type frame[T any] struct {
	Stamp Stamp
	Items []T
}

// stream is one side of a session. It joins what is sent close together in one frame.
type stream[Out, In any] struct {
	pipe pipe
	now  func() schedule.Instant
	wake chan struct{}

	mu      sync.Mutex
	queue   []Out
	closing bool
	// peerAhead is the Sent of the last frame received, less the time of its arrival.
	peerAhead schedule.Instant
	heard     bool
}

func newStream[Out, In any](conn *nats.Conn, in, out string, now func() schedule.Instant) (*stream[Out, In], error) {
	sub, err := conn.SubscribeSync(in)
	if err != nil {
		return nil, err
	}
	return &stream[Out, In]{pipe: pipe{conn: conn, in: sub, out: out}, now: now, wake: make(chan struct{}, 1)}, nil
}

// Send queues an item. It does nothing once the session is ending.
func (s *stream[Out, In]) Send(item Out) {
	s.mu.Lock()
	if !s.closing {
		s.queue = append(s.queue, item)
	}
	s.mu.Unlock()
	s.flushSoon()
}

// Close ends the session, after what has been queued.
func (s *stream[Out, In]) Close() {
	s.mu.Lock()
	s.closing = true
	s.mu.Unlock()
	s.flushSoon()
}

func (s *stream[Out, In]) flushSoon() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// write sends frames until the session ends, and then makes read return. fillStamp may set more fields of each
// stamp.
func (s *stream[Out, In]) write(fillStamp func(*Stamp)) {
	defer func() { _ = s.pipe.in.Unsubscribe() }() // It fails only if the connection is closed.
	encoder, tick := gob.NewEncoder(&s.pipe), time.NewTicker(heartbeatEvery)
	defer tick.Stop()
	for f := new(frame[Out]); !f.Stamp.Last; {
		select {
		case <-s.wake:
		case <-tick.C:
		}
		clear(f.Items)
		s.mu.Lock()
		f.Items, s.queue = s.queue, f.Items[:0]
		f.Stamp = Stamp{Sent: s.now(), Last: s.closing}
		if s.heard {
			f.Stamp.Echo = f.Stamp.Sent + s.peerAhead
		}
		s.mu.Unlock()
		fillStamp(&f.Stamp)
		if encoder.Encode(f) != nil {
			return
		}
	}
}

// read passes on each frame, with the time of its arrival, until the session ends.
func (s *stream[Out, In]) read(handle func(f *frame[In], at schedule.Instant)) error {
	defer s.Close()
	decoder := gob.NewDecoder(bufio.NewReader(&s.pipe))
	for f := new(frame[In]); ; {
		// gob leaves out zero values, so what it decodes into must be zero.
		clear(f.Items)
		*f = frame[In]{Items: f.Items[:0]}
		if err := decoder.Decode(f); err != nil {
			return err
		}
		at := s.now()
		s.mu.Lock()
		s.peerAhead, s.heard = f.Stamp.Sent-at, true
		s.mu.Unlock()
		handle(f, at)
		if f.Stamp.Last {
			return errClosed
		}
	}
}
