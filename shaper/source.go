package shaper

import (
	"context"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// Env is what the worker lends to a route's source and sink.
type Env struct {
	Conn *nats.Conn
	// JS is nil on a server with no JetStream.
	JS        jetstream.JetStream
	Log       *zap.Logger
	Namespace string
	Replicas  int
	// RouteID is this route's ID, and RouteIDs are those of all the worker's routes.
	RouteID  string
	RouteIDs []string
	// Confirm returns nil once NATS is known still to have what the worker has stored for the route. After a
	// fault, a Reader calls it before it acks anything, since an acked message may exist only as a parked copy.
	// It is nil outside a running route.
	Confirm func(context.Context) error
	// MarkInDoubt says that NATS has lost writes since the mark that Open is given. A message that has no ack must
	// then be read again, even if the mark calls it finished.
	MarkInDoubt bool
}

// Source describes where a route's messages come from. Package sources has the NATS ones. A reload
// compares sources with reflect.DeepEqual.
type Source interface {
	// Prepare creates what the source needs and changes nothing that a Reader is using. Every
	// worker calls it, at its start and before it accepts a reload. A *SetupError is final.
	Prepare(ctx context.Context, env Env) error
	// Open starts reading. mark is the last SourceState.Mark that was stored for the route, if any.
	Open(ctx context.Context, env Env, mark []byte) (Reader, error)
	// MemoryLimit is 0 if the source stores its messages. Otherwise they exist only in the worker,
	// and this is the most bytes of them that it may hold.
	MemoryLimit() int64
}

// Reader is an open Source. Read is called from one goroutine. The other methods are called from
// any, and only Close may block.
//
// A Reader that also has the method Results([]message.Result) is told what became of each message,
// before that message is settled. That method may block, and must not keep its argument.
type Reader interface {
	// Read waits for messages and appends them to buf, each once and in order of Sequence. It may
	// return another array, and keep an empty buf for its own use. The
	// first Read returns at once with all that an earlier Reader left unsettled, which may be
	// nothing. Read rides out faults. An error other than ctx's means that the Reader is of no more
	// use, and the worker opens another.
	Read(ctx context.Context, buf []Message) ([]Message, error)
	// Ack tells the source that it is done with these sequences. It must not keep the slice.
	Ack(sequences []uint64)
	// SetWindow bounds the messages that a source which stores them has out without an Ack.
	SetWindow(messages int)
	// State is cheap: it makes no request.
	State() SourceState
	// Mark returns a small record of progress, which the worker stores for the next Open. It is nil
	// if there is nothing to store. It is valid after Close too.
	Mark() []byte
	// Stop ends the intake. Read then returns what has already been taken in, and then io.EOF.
	Stop()
	// Close sends the last acks, and hands back what has none, in order.
	Close(ctx context.Context) error
}

// SourceState is what a Reader knows of its source.
type SourceState struct {
	// Pending is the number of messages that Read has not yet returned.
	Pending int64
	// Full is set while the window, by count or by bytes, keeps the Reader from fetching.
	Full bool
	// Unacked is the number of messages that count against the window.
	Unacked int
	// Lost counts the messages that went missing before Read: removed by the stream's own
	// retention, or past the MemoryLimit.
	Lost int64
	// Problem is why the Reader cannot read just now, in words for an operator.
	Problem string
}

// SetupError is a fault that trying again cannot mend, such as a missing permission. Its text is
// one sentence that says what to do.
type SetupError struct{ Err error }

func (e *SetupError) Error() string { return e.Err.Error() }
func (e *SetupError) Unwrap() error { return e.Err }
