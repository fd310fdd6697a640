package shaper

import (
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/message"
)

// Message is one unit of work. It is an alias of [message.Message], whose fields are:
//
//	Subject   string
//	Header    map[string][]string
//	Body      []byte
//	Published time.Time       // when the source stored or received it
//	Sequence  uint64          // its place in the source
//	Key       string          // the key of its line
//	Attempts  int             // the attempts that it has used so far
//	Origin    message.Origin  // stands for the route in its ID
//	Replay    *message.Replay // set on a dead letter that is being sent again
//	Entry     *Entry          // its entry in the route's lookup bucket, if the route has one
//
// A source sets the first five, and the worker sets the rest. The ID method gives the idempotency key,
// and HeaderValue finds a header in any letter case.
type Message = message.Message

// Config is all that a Worker runs. Only Routes is required.
type Config struct {
	Routes []Route

	// Namespace prefixes all that the worker creates in NATS. The default is "shaper".
	Namespace string
	// Domain is the JetStream domain, if there is one.
	Domain string
	// Replicas is how many copies NATS keeps of it. The default is 3 on a cluster, else 1.
	Replicas int
	// DeadLetterMaxAge removes older dead letters. The default keeps them.
	DeadLetterMaxAge time.Duration
	// DeadLetterMaxBytes bounds the dead letters. The default is 1 GiB.
	DeadLetterMaxBytes int64
	// History bounds the record of what became of each message.
	History History
	// ShutdownTimeout bounds a clean stop. The default is 25 s.
	ShutdownTimeout time.Duration
	// Log is told each change of state. The default is silent.
	Log *zap.Logger
}

// History bounds what the trace and history commands can tell. The zero History is on, with the defaults.
type History struct {
	// Off stops recording.
	Off bool
	// MaxAge is how long an event is kept. The default is three days.
	MaxAge time.Duration
	// MaxBytes is the most storage that history takes. The default is 256 MiB, or less in a small store.
	MaxBytes int64
}

// Route takes messages from a source to a sink, within its limits. Key, Priority and Results are
// templates, as described in docs/configuration.md.
type Route struct {
	Name string
	// ID owns the route's consumer, budgets and backlog. The default is Name.
	ID     string
	Source Source
	Limits []Limit
	Sink   Sink
	Retry  Retry
	// Lookup gives each tenant its own values, from a KV bucket. The zero Lookup is none.
	Lookup Lookup

	// Key puts messages in lines. The default is the limits' keys together, unless Ordered.
	Key string
	// Ordered keeps one message of a line in flight, until it is settled.
	Ordered bool
	// Priority is a whole number or a template. Where lines compete, the higher goes first.
	Priority string
	// MaxWait is the age past which a message expires. Zero means never.
	MaxWait time.Duration
	// DropExpired drops expired messages, which otherwise become dead letters.
	DropExpired bool
	// NotBefore is a template of when a message joins its line: a time with a zone, a Unix time, or a
	// duration after its publication.
	NotBefore string
	// Hours is when calls may start, as in "mon-fri 08:00-21:00". Timezone is a template of their zone,
	// by default "UTC".
	Hours    []string
	Timezone string
	Collapse Collapse
	// Results is the subject on which each final outcome is published.
	Results string
}

// Collapse sends only the newest of a line's waiting messages that have the same value of Key, which is a
// template. The zero Collapse sends them all.
type Collapse struct {
	Key string
	// Wait holds the newest until its key has been quiet for so long, but for at most Longest. The default
	// for that is ten times Wait.
	Wait, Longest time.Duration
}

// Limit is one rule that all of a route's calls keep. Key, Cost and ActualCost are templates.
type Limit struct {
	algorithms.Config

	// Name is optional, unless Shared.
	Name string
	// Shared makes this one budget for every route with a shared limit of the same Name. All of
	// them must describe it alike, and it can only Wait.
	Shared bool
	// Key gives each of its values a budget of its own.
	Key string
	// Cost is what a message spends: a number, a template or a sum. The default is 1 for each call.
	Cost string
	// ActualCost corrects a call's charge from the body of its answer, as in "{answer.usage.total_tokens}".
	ActualCost string
	// Overflow is what becomes of messages published faster than the limit. The default is
	// DeadLetter for a leaky bucket with a Capacity, and otherwise Wait.
	Overflow Overflow
	// Overrides replaces parts of the limit for exact values of Key.
	Overrides map[string]Override
	// Lookup takes the rate, burst or capacity from each key's entry, which wins over Overrides.
	Lookup LimitLookup
}

// Override changes a limit for one key. A zero field keeps the limit's own.
type Override struct {
	Rate     algorithms.Rate
	Burst    int64
	Capacity int64
}

// Overflow is a policy for messages published faster than a limit.
type Overflow string

// The overflow policies.
const (
	Wait       Overflow = "wait"
	Drop       Overflow = "drop"
	DeadLetter Overflow = "dead_letter"
)

// Retry says how failed calls are repeated. A zero field takes its default.
type Retry struct {
	// Attempts includes the first call. The default is 12.
	Attempts int
	// Backoff is the first wait, which doubles and is jittered. The default is 1 s.
	Backoff time.Duration
	// MaxBackoff is the longest wait. The default is 5 minutes.
	MaxBackoff time.Duration
}
