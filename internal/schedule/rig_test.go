package schedule

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/message"
)

// epoch is midnight UTC, when every timeline starts.
var epoch = Instant(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).UnixNano())

const ms = time.Millisecond

// tester is what a rig needs of *testing.T and *rapid.T.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig drives one route on virtual time.
type rig struct {
	t      tester
	shape  Shape
	policy Policy
	// answer decides each call's answer, and latency is how long it takes.
	answer  func(c sent) message.Answer
	latency time.Duration
	// full refuses dead letters.
	full bool
	// writeTime is how long the journal takes to write, while all else stands still.
	writeTime time.Duration
	// unanswered stores batches, and does not tell the scheduler.
	unanswered bool

	now      Instant
	sched    *Scheduler
	route    *Route
	state    *checkpoint.State
	journal  []stored.Entry
	cut      int
	sequence uint64
	flights  []flying

	sent  []sent
	ended []*Item
}

// sent is one call.
type sent struct {
	at        time.Duration // since the epoch
	key       string
	sequences []uint64
}

type flying struct {
	call   Call
	answer message.Answer
	ends   Instant
}

type anySink struct{}

func (anySink) Reserve(*Item) bool       { return true }
func (anySink) SameCall(_, _ *Item) bool { return true }

func limitOf(kind algorithms.Kind, rate string, changes ...func(*budget.Limit)) budget.Limit {
	r, err := algorithms.ParseRate(rate)
	if err != nil {
		panic(err)
	}
	l := budget.Limit{Config: algorithms.Config{Kind: kind, Rate: r}}
	for _, change := range changes {
		change(&l)
	}
	return l
}

func leaky(rate string, changes ...func(*budget.Limit)) budget.Limit {
	return limitOf(algorithms.LeakyBucket, rate, changes...)
}

func sliding(rate string, changes ...func(*budget.Limit)) budget.Limit {
	return limitOf(algorithms.SlidingWindow, rate, changes...)
}

func bucket(rate string, burst int64, changes ...func(*budget.Limit)) budget.Limit {
	return limitOf(algorithms.TokenBucket, rate, append(changes, func(l *budget.Limit) { l.Config.Burst = burst })...)
}

func keyed(l *budget.Limit)     { l.Key = "{subject}" }
func overflows(l *budget.Limit) { l.Overflows = true }
func costed(l *budget.Limit)    { l.Cost = "{header.Cost|1}" }

var bySubject = Shape{Key: "{subject}"}

func policyOf(limits ...budget.Limit) Policy {
	return Policy{Limits: limits, Attempts: 3, Backoff: time.Second, MaxBackoff: time.Minute, Concurrency: 64}
}

func newRig(t tester, shape Shape, policy Policy) *rig {
	r := &rig{t: t, shape: shape, policy: policy, now: epoch, answer: func(sent) message.Answer { return message.Answer{Outcome: message.Delivered} }}
	r.start()
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatalf("%v", err)
	}
}

// start begins from the journal alone, as after a crash unless stop came first.
func (r *rig) start(unsettled ...message.Message) {
	r.sched, r.state, r.flights = New(1), checkpoint.New(), nil
	for _, e := range r.journal {
		r.state.Restore(e)
	}
	r.must(r.state.Resume(r.policy.Limits, r.now))
	c, err := NewClassifier(r.shape, r.policy.Limits)
	r.must(err)
	r.route = NewRoute(c, r.state)
	r.must(r.route.SetPolicy(r.policy, anySink{}, nil, r.now))
	for _, m := range unsettled {
		r.admit(m)
	}
	r.sched.Attach(r.route)
}

func (r *rig) stop() {
	r.route.Stop()
	r.state.Close()
	r.save()
}

func (r *rig) change(edit func(*Policy)) {
	r.policy.Limits = slices.Clone(r.policy.Limits)
	edit(&r.policy)
	r.must(r.route.SetPolicy(r.policy, anySink{}, nil, r.now))
}

func (r *rig) save() (saved bool) {
	for ; r.state.Dirty(); saved = true {
		batch := r.state.Batch(r.now)
		if batch.Cut {
			r.cut = len(r.journal)
		}
		if r.journal = append(r.journal, batch.Entries...); batch.Trim {
			r.journal = slices.Clone(r.journal[r.cut:])
		}
		r.now += Instant(r.writeTime)
		if !r.unanswered {
			r.sched.Saved(r.state, batch, true, r.now)
		}
	}
	return saved
}

// message returns the next message, published now. Headers are name, value pairs.
func (r *rig) message(subject string, headers ...string) message.Message {
	r.sequence++
	m := message.Message{Subject: subject, Sequence: r.sequence, Published: time.Unix(0, int64(r.now)), Header: map[string][]string{}}
	for pair := range slices.Chunk(headers, 2) {
		m.Header[pair[0]] = pair[1:]
	}
	return m
}

func (r *rig) admit(m message.Message) {
	it := &Item{Message: m}
	r.route.classifier.Classify(it)
	r.route.Admit(it, r.now)
}

func (r *rig) publish(subject string, n int, headers ...string) {
	for range n {
		r.admit(r.message(subject, headers...))
	}
}

// run lets time pass.
func (r *rig) run(d time.Duration) {
	for end := r.now + Instant(d); ; {
		next := r.step()
		if next > end {
			r.now = end
			return
		}
		r.now = max(r.now, next)
	}
}

func (r *rig) step() (next Instant) {
	for len(r.flights) > 0 && r.flights[0].ends <= r.now {
		r.route.Answered(r.flights[0].call, &r.flights[0].answer, r.now)
		r.flights = r.flights[1:]
	}
	var work Work
	next = r.sched.Step(r.now, &work)
	for _, c := range work.Calls {
		s := sent{at: time.Duration(r.now - epoch), key: c.First.Key}
		for it := c.First; it != nil; it = it.Next() {
			s.sequences = append(s.sequences, it.Sequence)
		}
		r.sent = append(r.sent, s)
		r.flights = append(r.flights, flying{c, r.answer(s), r.now + Instant(r.latency)})
	}
	for _, it := range work.Ended {
		if r.full && it.Fate != nil && !it.Fate.Drop {
			r.route.Jammed(it, r.now)
			continue
		}
		r.route.Settled(it)
		r.ended = append(r.ended, it)
	}
	if r.save() || len(work.Ended) > 0 {
		return r.now
	}
	if len(r.flights) > 0 {
		return min(next, r.flights[0].ends)
	}
	return next
}

// times returns when the calls for a key started, or all calls for "".
func (r *rig) times(key string) (times []time.Duration) {
	for _, s := range r.sent {
		if key == "" || s.key == key {
			times = append(times, s.at)
		}
	}
	return times
}

// count returns how many messages ended for a reason, or were delivered for "".
func (r *rig) count(reason message.Reason) (n int) {
	for _, it := range r.ended {
		if it.Fate == nil && reason == "" || it.Fate != nil && cmp.Or(it.Fate.Reason, "purged") == reason {
			n++
		}
	}
	return n
}

// peak returns the most calls in any stretch of time.
func peak(times []time.Duration, stretch time.Duration) (most int) {
	for i := range times {
		n, _ := slices.BinarySearch(times, times[i]+stretch)
		most = max(most, n-i)
	}
	return most
}

func every(gap time.Duration, from time.Duration, n int) (times []time.Duration) {
	for i := range n {
		times = append(times, from+time.Duration(i)*gap)
	}
	return times
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantAll[T comparable](t *testing.T, what string, got, want []T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func wantBetween[T cmp.Ordered](t *testing.T, what string, got, least, most T) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s: got %v, want %v to %v", what, got, least, most)
	}
}
