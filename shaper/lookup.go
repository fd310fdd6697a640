package shaper

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/bucket"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/stats"
)

// Lookup gives each message an entry of a NATS KV bucket: a JSON object that templates read as
// {lookup.path.to.field}, and that a sink finds in Message.Entry. It is read when a call starts. A
// line whose entry is missing or unusable waits, and uses no attempt. See docs/lookups.md.
type Lookup struct {
	Bucket string
	// Key is a template of the entry's key. The default is the key of the message's line.
	Key string
	// Simulated stands in for the bucket in [Simulate], and returns a key's JSON. A Worker never calls it.
	// If it is nil, every entry is {}.
	Simulated func(key string) []byte
}

// LimitLookup has a limit take its rate, burst or capacity from each key's entry. Each field is empty
// or a template such as "{lookup.rate|10/s}", which replaces that field of the limit's Config. The
// limit's Key must be the lookup's.
type LimitLookup struct{ Rate, Burst, Capacity string }

// withDefaults parses the limit's lookup templates. It returns them, and a copy of the limit whose Config has the
// templates' default values.
func (l Limit) withDefaults() (Limit, *lookup.Limit, error) {
	parsed, err := lookup.ParseLimit(l.Lookup.Rate, l.Lookup.Burst, l.Lookup.Capacity)
	if parsed == nil || err != nil {
		return l, nil, err
	}
	l.Config = parsed.Base(l.Config)
	return l, parsed, nil
}

// setLimitLookups parses the templates of the plan's limits, and puts their defaults in the limits.
func (p *plan) setLimitLookups() error {
	limits := p.Limits
	p.Limits, p.limitLookups = make([]Limit, len(limits)), make([]*lookup.Limit, len(limits))
	for i, l := range limits {
		var err error
		p.Limits[i], p.limitLookups[i], err = l.withDefaults()
		if err != nil {
			return fmt.Errorf("limit %d: %w", i+1, err)
		}
	}
	return nil
}

// checkLookup reports a lookup that is incomplete, or {lookup.…} in a template that cannot have it. The plan must
// have its classifier already.
func (p *plan) checkLookup() error {
	switch bucket := p.Lookup.Bucket; {
	case bucket == "" && (p.Lookup.Key != "" || p.results != nil && p.results.UsesLookup()):
		return errors.New("its Lookup needs a Bucket")
	case bucket != "" && !rules.Bucket.MatchString(bucket):
		return fmt.Errorf("the lookup bucket %q is not valid: %s", bucket, rules.BucketAdvice)
	}
	onArrival := []string{p.Key, p.Priority, p.NotBefore, p.Collapse.Key, p.Lookup.Key}
	for _, l := range p.Limits {
		onArrival = append(onArrival, l.Key, l.Cost)
	}
	for _, text := range onArrival {
		if t, err := template.Parse(text, template.Text); err == nil && t.UsesLookup() {
			return fmt.Errorf("%s is worked out when a message arrives, so it cannot have {lookup.…}", text)
		}
	}
	for i, l := range p.Limits {
		if p.limitLookups[i] == nil {
			continue
		}
		if err := rules.CheckLookedUpLimit(l.Key, p.classifier.LookupKey()); err != nil {
			return fmt.Errorf("limit %d: %w", i+1, &algorithms.FieldError{Field: "key", Cause: err.Error()})
		}
	}
	return nil
}

// checkSharedLookups refuses a shared limit that would take a key's rate from two buckets.
func checkSharedLookups(plans []*plan) error {
	buckets := map[string]string{}
	for _, p := range plans {
		for i, l := range p.Limits {
			if !l.Shared || p.limitLookups[i] == nil {
				continue
			}
			buckets[l.Name] = cmp.Or(buckets[l.Name], p.Lookup.Bucket)
			if buckets[l.Name] != p.Lookup.Bucket {
				return fmt.Errorf("route %q: %s", p.Name, rules.OneBucket(l.Name))
			}
		}
	}
	return nil
}

// checkSinkLookup reports what keeps a sink's {lookup.…}, or the route's lookup, from ever working.
func (p *plan) checkSinkLookup(sender Sender, env Env) error {
	if p.Lookup.Bucket != "" && env.JS == nil {
		return errors.New("its lookup needs JetStream, which the server does not have")
	}
	if reader, reads := sender.(EntryReader); reads && p.Lookup.Bucket == "" {
		if _, err := reader.ReadEntry(nil); err != nil {
			return err
		}
	}
	return nil
}

// readEntry returns the values that the calls and results of a plan take from an entry.
func (p *plan) readEntry(sender Sender, e *Entry) (values []string, err error) {
	values = []string{e.JSON()} // A sink that does not say may use any of it.
	if reader, reads := sender.(EntryReader); reads {
		values, err = reader.ReadEntry(e)
	}
	if err == nil && p.results != nil {
		_, err = p.results.ReadEntry(nil, e)
	}
	return values, err
}

// lookups is a runner's copy of its lookup bucket. The engine's mutex guards it.
type lookups struct {
	table lookup.Table
	// connects has the waits for connections that are under way, by the key of their entry.
	connects map[string]*entryConnects
}

// entryConnects lets all the waits for a connection that use one entry be cancelled together. That happens when
// the entry changes, since the new entry may name another host.
type entryConnects struct {
	ctx    context.Context
	cancel context.CancelFunc
	count  int
}

// loadLookups reads the route's bucket, if it has one, and follows it until the route stops.
func (r *runner) loadLookups() error {
	if r.plan.Lookup.Bucket == "" {
		return nil
	}
	r.lookups.connects = map[string]*entryConnects{}
	follower := &bucket.Follower{
		Bucket: bucket.Bucket{Space: r.worker.backend.space, Name: r.plan.Lookup.Bucket},
		Table:  &r.lookups.table, Apply: r.applyLookups,
	}
	if err := follower.Poll(r.running); err != nil {
		return err
	}
	r.loops.Go(func() { follower.Run(r.running) })
	return nil
}

// applyLookups runs an update of the table under the engine's mutex, and tells the scheduler which entries
// changed.
func (r *runner) applyLookups(update func() []lookup.Change) {
	r.engine.do(func(now schedule.Instant) {
		hadProblem := r.lookups.table.Problem != nil
		changes := update()
		if !r.attached {
			return
		}
		for _, c := range changes {
			if connects := r.lookups.connects[c.Key]; connects != nil {
				connects.cancel()
				delete(r.lookups.connects, c.Key)
			}
		}
		r.route.Entries().Changed(changes, now)
		if hadProblem && r.lookups.table.Problem == nil {
			r.route.Entries().Recovered(now)
		}
	})
}

// setLookupLocked tells the scheduler what the runner's plan and sink need of an entry.
func (r *runner) setLookupLocked() {
	if p, sender := r.plan, r.sink.Sender; p.Lookup.Bucket != "" {
		r.route.SetLookup(schedule.Lookup{
			Table: &r.lookups.table, Limits: p.limitLookups,
			Read: func(e *Entry) ([]string, error) { return p.readEntry(sender, e) },
		})
	}
}

// connectContextLocked returns the context in which to wait for m's connection. release must follow, under the
// engine's mutex.
func (r *runner) connectContextLocked(m *Message) (ctx context.Context, release func()) {
	if m.Entry == nil {
		return r.running, func() {}
	}
	key := m.Entry.Key()
	connects := r.lookups.connects[key]
	if connects == nil {
		connects = new(entryConnects)
		connects.ctx, connects.cancel = context.WithCancel(r.running)
		r.lookups.connects[key] = connects
	}
	connects.count++
	return connects.ctx, func() {
		connects.count--
		if connects.count == 0 && r.lookups.connects[key] == connects {
			connects.cancel()
			delete(r.lookups.connects, key)
		}
	}
}

// ensureEntryLocked gives its entry to a message that ended with no call, if the subject of its result needs one.
func (r *runner) ensureEntryLocked(it *schedule.Item) {
	if results := r.plan.results; it.Entry == nil && results != nil && results.UsesLookup() {
		it.Entry = r.route.Entries().Of(it, r.engine.clock.now())
	}
}

// describeLookedUp shows a rate that entries give as its template, in place of the template's default.
func describeLookedUp(shown *stats.Limit, l Limit) {
	if l.Lookup.Rate != "" && !shown.Overridden {
		shown.Rate, shown.PerSecond = l.Lookup.Rate, 0
	}
}

// checkMessage has a sink check m. The lookup entry is not known until the message's turn, so a stand-in takes its
// place.
func checkMessage(s Sender, m *Message, hasLookup bool) error {
	if !hasLookup {
		return s.Check(m)
	}
	m.Entry = template.AnyEntry
	err := s.Check(m)
	m.Entry = nil
	return err
}
