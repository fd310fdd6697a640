package sources

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/shaper"
)

// JetStream error codes that the client library has no name for.
const (
	codeMaxStreams          = 10027
	codeSubjectsTaken       = 10065
	codeWorkQueueUnfiltered = 10099
	codeWorkQueueOverlap    = 10100
	codeWorkQueueDeliver    = 10101
	codeMaxAckPending       = 10121
)

const noJetStream = `this NATS server or account has no JetStream: enable it, check js_domain, or set the source's type to "core"`

// errMissing starts the sentence about a stream or consumer that does not exist.
var errMissing = errors.New("there is no")

func setupf(format string, args ...any) error {
	return &shaper.SetupError{Err: fmt.Errorf(format, args...)}
}

// explain turns the errors that trying again cannot mend into a SetupError.
func explain(nc *nats.Conn, err error) error {
	switch {
	case store.HasCode(err, jetstream.JSErrCodeJetStreamNotEnabled, jetstream.JSErrCodeJetStreamNotEnabledForAccount):
		return setupf(noJetStream)
	case store.HasCode(err, jetstream.JSErrCodeMaximumConsumersLimit):
		return setupf("the stream or account allows no more consumers: raise its limit, or free one with `shaper route delete`")
	case store.HasCode(err, codeMaxStreams):
		return setupf("the account allows no more streams: raise its max_streams, or name an existing stream as `stream`")
	case store.HasCode(err, codeWorkQueueUnfiltered, codeWorkQueueOverlap):
		return setupf("a work-queue stream gives a subject to one consumer only, and another has these: " +
			"change `subjects`, bind to it with `consumer`, or set `id` to a renamed route's old name")
	case store.HasCode(err, codeWorkQueueDeliver):
		return setupf("a work-queue stream can only be read from its start: remove `deliver`")
	case store.HasCode(err, codeSubjectsTaken):
		return setupf("another stream already takes in some of these subjects: name that one as `stream`, or change `subjects`")
	case errors.Is(err, context.DeadlineExceeded):
		// A request that is not permitted gets no answer.
		if denied := denial(nc, "$JS.", store.InboxPrefix(nc)); denied != nil {
			return denied
		}
	}
	return err
}

// denial returns a SetupError if the connection's last error is the server's refusal of a subject
// that starts with one of the prefixes.
func denial(nc *nats.Conn, prefixes ...string) error {
	last := store.LastDenial(nc)
	for _, prefix := range prefixes {
		if last != nil && strings.HasPrefix(last.Subject, prefix) {
			return &shaper.SetupError{Err: last}
		}
	}
	return nil
}
