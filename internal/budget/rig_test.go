package budget

import (
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/stored"
)

// epoch is midnight UTC, when every timeline starts.
var epoch = Instant(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).UnixNano())

const ms = time.Millisecond

// tester is what a rig needs of *testing.T and *rapid.T.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig drives a Set on virtual time, with a journal in memory.
type rig struct {
	t       tester
	now     Instant
	limits  []Limit
	set     *Set
	journal []stored.Entry
	cut     int
	written int // entries, since the start
}

func rate(text string) algorithms.Rate {
	r, err := algorithms.ParseRate(text)
	if err != nil {
		panic(err)
	}
	return r
}

func limitOf(kind algorithms.Kind, text string, changes ...func(*Limit)) Limit {
	l := Limit{Config: algorithms.Config{Kind: kind, Rate: rate(text)}}
	for _, change := range changes {
		change(&l)
	}
	return l
}

func leaky(text string, changes ...func(*Limit)) Limit {
	return limitOf(algorithms.LeakyBucket, text, changes...)
}

func sliding(text string, changes ...func(*Limit)) Limit {
	return limitOf(algorithms.SlidingWindow, text, changes...)
}

func fixed(text string, changes ...func(*Limit)) Limit {
	return limitOf(algorithms.FixedWindow, text, changes...)
}

func bucket(text string, burst int64, changes ...func(*Limit)) Limit {
	return limitOf(algorithms.TokenBucket, text, append(changes, func(l *Limit) { l.Config.Burst = burst })...)
}

func keyed(l *Limit)     { l.Key = "{subject}" }
func overflows(l *Limit) { l.Overflows = true }
func adjusted(l *Limit)  { l.Cost, l.ActualCost = "{size}", "{answer.used}" }
func fromFirst(l *Limit) { l.Config.FromFirstMessage = true }

// ordered returns l with an operator's rate in place of its own.
func ordered(l Limit, text string) Limit {
	l.FileRate, l.Config.Rate = l.Config.Rate, rate(text)
	return l
}

// orderedFor returns l with an operator's rate for one key.
func orderedFor(l Limit, key, text string) Limit {
	o := ordered(l, text)
	l.Overrides = append(slices.Clone(l.Overrides), Override{Key: []byte(key), Config: o.Config, FileRate: o.FileRate})
	return l
}

func newRig(t tester, limits ...Limit) *rig {
	r := &rig{t: t, now: epoch, limits: limits}
	r.crash()
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatalf("%v", err)
	}
}

// crash begins again from the journal alone.
func (r *rig) crash() {
	r.set = NewSet()
	for _, e := range r.journal {
		r.set.Restore(e)
	}
	r.must(r.set.Resume(r.limits, r.now))
	r.save()
}

func (r *rig) restart() {
	r.set.Close()
	r.save()
	r.crash()
}

func (r *rig) change(limits ...Limit) {
	r.limits = limits
	r.must(r.set.SetLimits(limits, r.now))
	r.save()
}

func (r *rig) setRule(key string, own KeyRule) {
	r.must(r.set.Limiter(0).SetRule(key, own, r.now))
}

func (r *rig) save() {
	for r.set.Dirty() {
		batch := r.set.Batch(r.now)
		if batch.StartsSnapshot {
			r.cut = len(r.journal)
		}
		r.journal, r.written = append(append(r.journal, batch.Entries...), batch.Last...), r.written+len(batch.Entries)
		if batch.EndsSnapshot {
			r.journal = slices.Clone(r.journal[r.cut:])
		}
		r.set.Saved(batch, true, r.now)
	}
}

// wait lets time pass with no calls.
func (r *rig) wait(d time.Duration) {
	r.now += Instant(d)
	r.set.Tidy(r.now)
}

// call makes one call if the limits allow it by the time end, and leaves the clock at that call or at end.
func (r *rig) call(key string, cost int64, end Instant) bool {
	var spends []Spend
	at := r.now
	for i, l := range r.limits {
		spend := Spend{r.set.Limiter(i).Budget(map[bool]string{true: key}[l.Key != ""]), cost}
		spends, at = append(spends, spend), max(at, spend.Budget.Next(r.now, cost))
	}
	r.now = min(at, end)
	if at > end {
		return false
	}
	for _, s := range spends {
		for !s.Budget.Prepaid(at, cost) {
			s.Budget.Prepay(cost)
			r.save()
		}
	}
	r.set.Charge(spends, at)
	return true
}

// send makes up to n calls of cost 1 as early as it can, within d. It returns their times.
func (r *rig) send(key string, n int, d time.Duration) (times []Instant) {
	for end := r.now + Instant(d); len(times) < n && r.call(key, 1, end); {
		times = append(times, r.now)
	}
	return times
}

// flood returns how many calls leave within d.
func (r *rig) flood(key string, d time.Duration) int { return len(r.send(key, 1<<30, d)) }

func (r *rig) remaining(key string) int64 { return r.set.Limiter(0).Status(key, r.now).Remaining }

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantBetween(t *testing.T, what string, got, least, most int) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s: got %d, want %d to %d", what, got, least, most)
	}
}
