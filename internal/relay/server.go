package relay

import (
	"crypto/rand"
	"encoding/json"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/schedule"
)

// Session is the holder's side of a session with one other worker.
type Session struct {
	*stream[Reply, Request]
}

// Serve answers the workers that dial a subject, until the subscription ends. It calls accept with
// each new session, on a goroutine of its own, and accept must call [Session.Run].
func Serve(conn *nats.Conn, subject string, rules Rules, now func() schedule.Instant, accept func(*Session)) (*nats.Subscription, error) {
	return conn.Subscribe(subject, func(m *nats.Msg) {
		session := rand.Text()
		s, err := newStream[Reply, Request](conn, toHolder(subject, session), fromHolder(subject, session), now)
		if err != nil {
			return // The worker dials again.
		}
		go accept(&Session{s})
		reply, _ := json.Marshal(welcome{version, session, rules}) // nothing in it can fail to marshal
		_ = m.Respond(reply)                                       // A session that nobody joins ends by its silence.
	})
}

func toHolder(subject, session string) string   { return subject + "." + session + ".ask" }
func fromHolder(subject, session string) string { return subject + "." + session + ".turn" }

// Run passes on the other worker's requests until the session ends. handle must not keep the slice.
func (s *Session) Run(handle func(Stamp, []Request)) {
	var writer sync.WaitGroup
	joined := false
	_ = s.read(func(f *frame[Request], _ schedule.Instant) {
		// Only its first frame shows that the other worker has subscribed.
		if !joined {
			joined = true
			s.flushSoon()
			writer.Go(func() { s.write(func(*Stamp) {}) })
		}
		handle(f.Stamp, f.Items)
	}) // Whatever ended the session, the other worker dials again.
	writer.Wait()
	if !joined {
		_ = s.pipe.in.Unsubscribe()
	}
}
