package schedule

import (
	"cmp"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/checkpoint"
	"github.com/shaper/shaper/internal/receiver"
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
	// callTime, if set, gives each call a latency of its own.
	callTime func(c sent) time.Duration
	// window, if set, is the most messages that the source has out without an ack.
	window int
	// full refuses dead letters.
	full bool
	// writeTime is how long the journal takes to write, while all else stands still.
	writeTime time.Duration
	// storeTime is how long it takes to settle a message, and to read or write the parking store.
	storeTime time.Duration
	// unanswered stores batches, and does not tell the scheduler.
	unanswered bool
	// unsaved leaves the writing of batches to the test.
	unsaved bool

	now      Instant
	sched    *Scheduler
	route    *Route
	state    *checkpoint.State
	journal  []stored.Entry
	cut      int
	sequence uint64
	flights  queue[*flying]
	storing  queue[*Work]
	// unread is what the source has not handed over, and unacked what it has. records is the parking store.
	unread     []message.Message
	unacked    map[uint64]message.Message
	records    map[uint64][]message.Message
	lastRecord uint64
	maintainAt Instant

	sent  []sent
	ended []*Item
}

// sent is one call.
type sent struct {
	at        time.Duration // since the epoch
	key       string
	sequences []uint64
	attempts  int // that the first message had used
}

type flying struct {
	call   Call
	answer message.Answer
	at     position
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
	return Policy{Limits: limits, Policy: receiver.Policy{Attempts: 3, Backoff: time.Second, MaxBackoff: time.Minute, Concurrency: 64}}
}

// adaptive is a policy that leaves the concurrency to the scheduler.
func adaptive(limits ...budget.Limit) Policy {
	policy := policyOf(limits...)
	policy.Concurrency = 0
	return policy
}

func newRig(t tester, shape Shape, policy Policy) *rig {
	r := &rig{t: t, shape: shape, policy: policy, now: epoch, answer: func(sent) message.Answer { return message.Answer{Outcome: message.Delivered} }}
	r.records = map[uint64][]message.Message{}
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
	r.sched, r.state, r.flights = New(), checkpoint.New(), queue[*flying]{}
	r.unacked, r.storing = map[uint64]message.Message{}, queue[*Work]{}
	for _, e := range r.journal {
		r.state.Restore(e)
	}
	r.must(r.state.Resume(r.policy.Limits, r.now))
	c, err := NewClassifier(r.shape, r.policy.Limits)
	r.must(err)
	r.route = NewRoute(c, r.state, r, 1)
	for _, sequence := range slices.Sorted(maps.Keys(r.records)) {
		r.index(sequence)
	}
	r.route.Indexed()
	r.must(r.route.SetPolicy(r.policy, anySink{}, nil, r.now))
	for _, m := range unsettled {
		r.admit(m)
	}
	r.sched.Attach(r.route, r.now)
}

// index tells the route of a record in the parking store.
func (r *rig) index(sequence uint64) {
	rec := stored.Record{Sequence: sequence, Stamp: r.records[sequence][0].Published.UnixNano()}
	for i, m := range r.records[sequence] {
		if m.Subject != "" {
			rec.Stored, rec.Tags = rec.Stored|1<<i, append(rec.Tags, r.route.classifier.Tag(&m))
		}
	}
	r.route.Index(rec, r.now)
}

// crash starts again from what is stored. The source hands over again what had no ack.
func (r *rig) crash() {
	var again []message.Message
	for _, sequence := range slices.Sorted(maps.Keys(r.unacked)) {
		again = append(again, r.unacked[sequence])
	}
	r.start(again...)
}

// CanPark implements Source.
func (r *rig) CanPark() bool { return r.window > 0 }

// Unacked implements Source.
func (r *rig) Unacked() int { return len(r.unacked) }

// Congested implements Source.
func (r *rig) Congested() bool { return len(r.unread) > 0 && len(r.unacked) >= r.window }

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
	for ; !r.unsaved && r.state.Dirty(); saved = true {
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
	if r.window > 0 {
		r.unacked[m.Sequence] = m
	}
}

func (r *rig) publish(subject string, n int, headers ...string) {
	for range n {
		r.unread = append(r.unread, r.message(subject, headers...))
	}
	r.read()
}

// read admits what the window has room for, and reports whether there was anything.
func (r *rig) read() (got bool) {
	for ; len(r.unread) > 0 && (r.window == 0 || len(r.unacked) < r.window); r.unread = r.unread[1:] {
		r.admit(r.unread[0])
		got = true
	}
	return got
}

// run lets time pass.
func (r *rig) run(d time.Duration) {
	for end, spins := r.now+Instant(d), 0; ; spins++ {
		next := r.step()
		if next > r.now {
			spins = 0
		} else if spins == 50_000 {
			r.t.Fatalf("the scheduler is busy for ever at %v", time.Duration(r.now-epoch))
		}
		if next > end {
			r.now = end
			return
		}
		r.now = max(r.now, next)
	}
}

func (r *rig) step() (next Instant) {
	for r.flights.due(r.now) {
		f := r.flights.pop()
		f.call.Done(&f.answer, r.now)
	}
	if r.window > 0 && r.now >= r.maintainAt {
		r.route.Maintain(r.now)
		r.maintainAt = r.now + Instant(100*ms)
	}
	var work Work
	next = r.sched.Step(r.now, &work)
	for _, c := range work.Calls {
		r.call(c)
	}
	if len(work.Ended)+len(work.Parks)+len(work.Loads)+len(work.Deletes) > 0 {
		r.storing.put(&work, new(position), rank{major: int64(r.now) + int64(r.storeTime)})
	}
	for r.storing.due(r.now) {
		r.store(r.storing.pop())
		next = r.now
	}
	if saved, read := r.save(), r.read(); saved || read {
		return r.now
	}
	if r.Congested() {
		next = min(next, r.maintainAt)
	}
	return min(next, r.flights.next(), r.storing.next())
}

func (r *rig) call(c Call) {
	s := sent{at: time.Duration(r.now - epoch), key: c.First.Key, attempts: c.First.Attempts}
	for it := c.First; it != nil; it = it.Next() {
		s.sequences = append(s.sequences, it.Sequence)
	}
	r.sent = append(r.sent, s)
	f, latency := &flying{call: c, answer: r.answer(s)}, r.latency
	if r.callTime != nil {
		latency = r.callTime(s)
	}
	r.flights.put(f, &f.at, rank{int64(r.now) + int64(latency), int64(len(r.sent))})
}

// store settles messages, and does the work of a parking store.
func (r *rig) store(work *Work) {
	for _, it := range work.Ended {
		if r.full && it.deadLetter() {
			it.DeadLetterBlocked(r.now)
			continue
		}
		if it.Settled() {
			delete(r.unacked, it.Sequence)
		}
		r.ended = append(r.ended, it)
	}
	for _, park := range work.Parks {
		var refs []stored.Ref
		for chunk := range slices.Chunk(park.Items, stored.PerRecord) {
			r.lastRecord++
			for i, it := range chunk {
				m := message.Message{Subject: it.Subject, Header: it.Header, Body: it.Body, Published: it.Published, Sequence: it.Sequence, Replay: it.Replay}
				r.records[r.lastRecord] = append(r.records[r.lastRecord], m)
				refs = append(refs, stored.NewRef(r.lastRecord, i))
			}
		}
		for _, sequence := range park.Done(refs, r.now) {
			delete(r.unacked, sequence)
		}
	}
	for _, load := range work.Loads {
		items := make([]*Item, len(load.Refs))
		for i, ref := range load.Refs {
			items[i] = &Item{Message: r.records[ref.Record()][ref.Index()]}
			r.route.classifier.Classify(items[i])
		}
		load.Done(items, r.now)
	}
	for _, del := range work.Deletes {
		for _, sequence := range del.Records {
			delete(r.records, sequence)
		}
		for _, rec := range del.Shrink {
			for i := range r.records[rec.Sequence] {
				if rec.Stored&(1<<i) == 0 {
					r.records[rec.Sequence][i].Subject = ""
				}
			}
		}
		del.Done(true, true, r.now)
	}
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
		if it.Disposition == nil && reason == "" || it.Disposition != nil && it.Disposition.Reason == reason {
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
