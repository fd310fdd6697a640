package schedule

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/proptest"
	"github.com/shaper/shaper/internal/table"
)

// The reference knows nothing of queues, gates or algorithms. At each tick it looks at every line,
// counts past calls to see what the limits allow, and serves the best line until none can go.
type reference struct {
	lines []*referenceLine
	calls []referenceCall
	turn  int
}

type referenceLine struct {
	user, tenant string
	priority     int
	waiting      []uint64
	turn         int
}

type referenceCall struct {
	tick         int
	user, tenant string
	sequence     uint64
}

// window is a sliding window of count calls in ticks.
type window struct{ count, ticks int }

func (w window) allows(calls []referenceCall, tick int, counts func(referenceCall) bool) bool {
	n := 0
	for _, c := range calls {
		if c.tick > tick-w.ticks && counts(c) {
			n++
		}
	}
	return n < w.count
}

func (ref *reference) serve(tick int, all, perTenant, perUser window) {
	for {
		var best *referenceLine
		for _, l := range ref.lines {
			if len(l.waiting) > 0 && all.allows(ref.calls, tick, func(referenceCall) bool { return true }) &&
				perTenant.allows(ref.calls, tick, func(c referenceCall) bool { return c.tenant == l.tenant }) &&
				perUser.allows(ref.calls, tick, func(c referenceCall) bool { return c.user == l.user }) &&
				(best == nil || l.priority > best.priority || l.priority == best.priority && l.turn < best.turn) {
				best = l
			}
		}
		if best == nil {
			return
		}
		ref.calls = append(ref.calls, referenceCall{tick, best.user, best.tenant, best.waiting[0]})
		ref.turn++
		best.waiting, best.turn = best.waiting[1:], ref.turn
	}
}

// Equal timelines show at once that no limit is exceeded, that none is left idle, that lines start in
// order, and that they take turns by priority.
func TestLinesAreServedAsAnIndependentCalculationServesThem(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		const tick = 100 * ms
		draw := func(name string, most int) (window, budget.Limit) {
			w := window{rapid.IntRange(1, most).Draw(t, name), rapid.IntRange(1, 12).Draw(t, name+" ticks")}
			return w, sliding(fmt.Sprintf("%d/%dms", w.count, w.ticks*100))
		}
		all, allLimit := draw("all", 12)
		perTenant, tenantLimit := draw("tenant", 6)
		perUser, userLimit := draw("user", 3)
		tenantLimit.Key, userLimit.Key = "{header.Tenant}", "{subject}"
		policy := policyOf(allLimit, tenantLimit, userLimit)
		policy.Concurrency = 1000
		r := newRig(t, Shape{Key: "{subject}", Priority: "{header.Priority}"}, policy)
		r.run(0)

		ref := &reference{}
		for i := range rapid.IntRange(1, 12).Draw(t, "users") {
			ref.lines = append(ref.lines, &referenceLine{
				user: fmt.Sprint("u", i), tenant: fmt.Sprint(rapid.IntRange(0, 2).Draw(t, "tenant of")),
				priority: rapid.IntRange(0, 2).Draw(t, "priority"),
			})
		}
		for now := range 80 {
			r.now = epoch + Instant(now)*Instant(tick)
			for _, i := range rapid.SliceOfN(rapid.IntRange(0, len(ref.lines)-1), 0, max(8-now/4, 0)).Draw(t, "arrivals") {
				l := ref.lines[i]
				r.publish(l.user, 1, "Tenant", l.tenant, "Priority", fmt.Sprint(l.priority))
				if len(l.waiting) == 0 {
					ref.turn++
					l.turn = ref.turn
				}
				l.waiting = append(l.waiting, r.sequence)
			}
			r.run(0)
			ref.serve(now, all, perTenant, perUser)
		}
		var got []referenceCall
		for _, s := range r.sent {
			at := slices.IndexFunc(ref.lines, func(l *referenceLine) bool { return l.user == s.key })
			got = append(got, referenceCall{int(s.at / tick), s.key, ref.lines[at].tenant, s.sequences[0]})
		}
		if !slices.Equal(got, ref.calls) {
			t.Fatalf("\n got %v\nwant %v", got, ref.calls)
		}
	})
}

func TestACostlyMessageIsNotStarvedByCheapOnes(t *testing.T) {
	for name, limit := range map[string]budget.Limit{
		"one budget": bucket("10/s", 10, costed),
		"a tenant's": bucket("10/s", 10, costed, func(l *budget.Limit) { l.Key = "{header.Tenant|acme}" }),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, bySubject, policyOf(limit))
			r.publish("cheap", 10)
			r.run(0)
			r.publish("costly", 1, "Cost", "10")
			for i := range 30 {
				r.run(100 * ms)
				r.publish(fmt.Sprint("cheap", i), 1)
			}
			wantAll(t, "the costly call", r.times("costly"), []time.Duration{time.Second})
		})
	}
}

func TestOneKeyCannotTakeEverySlot(t *testing.T) {
	r := newRig(t, bySubject, policyOf())
	r.latency = time.Minute
	r.publish("slow", 100)
	r.run(time.Second)
	r.publish("other", 1)
	r.run(0)
	want(t, "calls for the slow key", len(r.times("slow")), 32)
	wantAll(t, "the other key", r.times("other"), []time.Duration{time.Second})
}

func TestKeysThatDifferNeverShareABudget(t *testing.T) {
	long := string(make([]byte, 5000))
	keys := []string{"a", "A", "", "a ", "\xff", "\xfe", long + "x", long + "y", table.ShortKey(long + "x")}
	r := newRig(t, Shape{}, policyOf(leaky("1/h", func(l *budget.Limit) { l.Key = "{header.Key}" })))
	for _, key := range keys {
		r.publish("s", 2, "Key", key)
	}
	r.run(time.Minute)
	want(t, "calls", len(r.sent), len(keys))
}

func TestJoinedKeysDoNotCollide(t *testing.T) {
	a, b := leaky("1/h"), leaky("1/h")
	a.Key, b.Key = "{header.A}", "{header.B}"
	r := newRig(t, Shape{}, policyOf(a, b))
	r.publish("s", 1, "A", "x/y", "B", "z")
	r.publish("s", 1, "A", "x", "B", "y/z")
	r.run(0)
	wantAll(t, "keys", []string{r.sent[0].key, r.sent[1].key}, []string{`x\/y/z`, `x/y\/z`})
}

func TestForgettingAKeyHandsOutNoBurst(t *testing.T) {
	r := newRig(t, Shape{}, policyOf(bucket("1/s", 5, keyed)))
	for range 10 {
		r.publish("a", 5)
		r.run(6 * time.Second)
		r.state.Tidy(r.now)
	}
	r.run(10 * time.Second)
	wantBetween(t, "calls in the busiest 10 s", peak(r.times("a"), 10*time.Second), 10, 15)
	r.state.Tidy(r.now)
	want(t, "budgets left", r.state.Budgets.Limiter(0).Len(), 0)
	want(t, "lines left", r.route.lines.Len(), 0)
}
