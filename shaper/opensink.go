package shaper

import (
	"context"
	"reflect"

	"github.com/shaper/shaper/internal/schedule"
)

// openSink is a route's Sender, as the scheduler sees it. After a reload, the old openSink lives on until
// its calls have ended.
type openSink struct {
	Sender

	plan      *plan     // the plan whose Sink this is
	connector Connector // nil if the Sender needs no connections
	batcher   Batcher   // nil if any messages of a line can share a call
	closed    func()    // called once the Sender is closed

	// users counts the calls and connects under way, and one more until the sink is replaced or its route
	// stops. The engine's mutex guards it.
	users int
}

func newOpenSink(ctx context.Context, p *plan, env Env, done func(...*Call)) (*openSink, error) {
	sender, err := p.Sink.Open(ctx, env, done)
	if err != nil {
		return nil, err
	}
	s := &openSink{Sender: sender, plan: p, users: 1}
	s.connector, _ = sender.(Connector)
	s.batcher, _ = sender.(Batcher)
	return s, nil
}

// Reserve implements schedule.Sink.
func (s *openSink) Reserve(it *schedule.Item) bool {
	return s.connector == nil || s.connector.Reserve(&it.Message)
}

// SameCall implements schedule.Sink.
func (s *openSink) SameCall(first, next *schedule.Item) bool {
	return s.batcher == nil || s.batcher.SameCall(&first.Message, &next.Message)
}

// releaseLocked ends one use of the sink. The last use closes it.
func (s *openSink) releaseLocked() {
	s.users--
	if s.users == 0 {
		go func() {
			defer s.closed()
			_ = s.Close() // Every call has been answered, so nothing depends on this.
		}()
	}
}

// sinkDiffers reports whether a reload is known to have changed a sink. A sink that holds a function
// does not even equal itself, so all that can be compared then is its type.
func sinkDiffers(old, next Sink) bool {
	canCompare := reflect.DeepEqual(old, old) //nolint:gocritic // It is false for a sink that holds a function.
	return reflect.TypeOf(old) != reflect.TypeOf(next) || canCompare && !reflect.DeepEqual(old, next)
}
