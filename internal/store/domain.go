package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// ErrSharedSubjects means that another JetStream domain stores what is published in this namespace.
var ErrSharedSubjects = errors.New("another JetStream domain on this NATS network has streams for the same namespace, so each would store the other's messages")

// CheckSubjects returns ErrSharedSubjects if a stream outside this JetStream domain listens on the
// namespace's subjects. A leaf link keeps two domains' APIs apart, but passes their other subjects.
// If NATS cannot tell, CheckSubjects returns nil.
//
// Once this domain has streams of its own, the check always takes as long as wait, which is the time
// that the other domain is given to answer. Before that it is quick, and ignores wait.
func (s Space) CheckSubjects(ctx context.Context, wait time.Duration) error {
	// One look can mislead: a sibling may have just created the stream, or it may have two leaders.
	for range 2 {
		own := 1
		if _, err := s.JS.Stream(ctx, s.Name("state")); errors.Is(err, jetstream.ErrStreamNotFound) {
			own, wait = 0, time.Second
		} else if err != nil || wait == 0 {
			return nil
		}
		if !s.moreStreamsThan(ctx, own, wait) {
			return nil
		}
	}
	return fmt.Errorf("%w: set nats.namespace to something other than %q in one of them, and delete that one's %s streams, if it has any",
		ErrSharedSubjects, s.Namespace, s.Name("*"))
}

// CheckSubjectsAtStart is CheckSubjects for a worker that is about to create its streams. It delays
// the start only where JetStream has a domain.
func (s Space) CheckSubjectsAtStart(ctx context.Context) error {
	var wait time.Duration
	if account, err := s.JS.AccountInfo(ctx); err == nil && account.Domain != "" {
		wait = 400 * time.Millisecond
	}
	return s.CheckSubjects(ctx, wait)
}

// moreStreamsThan publishes a message that every stream refuses, and counts the refusals.
func (s Space) moreStreamsThan(ctx context.Context, count int, wait time.Duration) bool {
	answers, err := s.Conn().SubscribeSync(s.Conn().NewInbox())
	if err != nil {
		return false
	}
	defer answers.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	probe := &nats.Msg{Subject: s.Subject("state", "probe"), Reply: answers.Subject, Header: nats.Header{jetstream.ExpectedStreamHeader: {"."}}}
	if s.Conn().PublishMsg(probe) != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for count >= 0 {
		answer, err := answers.NextMsgWithContext(ctx)
		if err != nil {
			return false
		}
		var r response
		if r.decode(answer) != nil && r.Error != nil {
			count--
		}
	}
	return true
}
