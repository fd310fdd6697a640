//go:build linux

package fault

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"
)

func ms(n int) time.Duration { return time.Duration(n) * time.Millisecond }

var (
	tenASecond = limit{Algorithm: leakyBucket, Count: 10, Period: time.Second}
	twoAMinute = limit{Algorithm: slidingWindow, Count: 2, Period: time.Minute, PerKey: true}
	burstOf3   = limit{Algorithm: tokenBucket, Count: 1, Period: time.Second, Burst: 3}
)

var madeUpRules = rules{
	routes: []route{
		{name: "a", checks: usualChecks, steadyKeys: []string{"steady"}},
		{name: "smooth", checks: usualChecks, sharesLimit: true},
		{name: "shared", checks: usualChecks, sharesLimit: true},
		{name: "leaky", checks: usualChecks, limit: tenASecond},
		{name: "bucket", checks: usualChecks, limit: burstOf3},
		{name: "window", checks: usualChecks, limit: twoAMinute},
		{name: "ordered", checks: []routeCheck{allDelivered, oneAtATime}},
		{name: "police", checks: []routeCheck{onlyOverflows("flood")}},
		{name: "later", checks: []routeCheck{neverEarly}},
		{name: "hours", checks: []routeCheck{inEvenMinutes}},
		{name: "collapsing", checks: []routeCheck{lastIsSentLast}},
	},
	shared: tenASecond, concurrency: 2, late: ms(20),
}

// send publishes a message for each time, in milliseconds, and has worker1 deliver it then.
func (h *history) send(route, key string, times ...int) {
	for _, at := range times {
		m := message{ID: len(h.Offered) + 1, Route: route, Key: key, OfferedAt: ms(at)}
		h.Offered[m.ID], h.Messages = m, append(h.Messages, m)
		h.again(m.ID, at)
	}
}

func (h *history) again(id, at int) {
	h.Calls = append(h.Calls, call{At: ms(at), ID: id, Worker: "worker1", IdempotencyKey: fmt.Sprint("key", id)})
}

func (h *history) fail(target string, kind faultKind, from, to int) {
	h.Faults = append(h.Faults, fault{Kind: kind, Target: target, From: ms(from), To: ms(to)})
}

// A step makes up part of a history.
type step func(*history)

func all(steps ...step) step {
	return func(h *history) {
		for _, do := range steps {
			do(h)
		}
	}
}

func sent(route string, times ...int) step { return func(h *history) { h.send(route, "", times...) } }

func failure(target string, kind faultKind, from, to int) step {
	return func(h *history) { h.fail(target, kind, from, to) }
}

func newLimit(route string, kind faultKind, l limit, from, to int) step {
	return func(h *history) {
		h.Faults = append(h.Faults, fault{Kind: kind, Target: route, From: ms(from), To: ms(to), Limit: l})
	}
}

func TestCheckerFindsMadeUpViolations(t *testing.T) {
	t.Parallel()
	repeatAround := func(target string, k faultKind, from, to int) func(*history) {
		return func(h *history) { h.send("a", "", 10_000); h.again(1, 30_000); h.fail(target, k, from, to) }
	}
	atThaw := func(target string, times ...int) func(*history) {
		return func(h *history) { h.send("smooth", "", times...); h.fail(target, freeze, 4000, 5000) }
	}
	steady := func(times ...int) step { return func(h *history) { h.send("a", "steady", times...) } }
	retryOfHungCall := func(at int) step {
		return func(h *history) {
			h.send("a", "", 0)
			h.Calls[0].Failed, h.Calls[0].HungUntil = true, ms(5000)
			h.again(1, at)
		}
	}
	dueAt := func(at int) step { return func(h *history) { h.Messages[0].Due = ms(at) } }
	inZone := func(key string, times ...int) step { return func(h *history) { h.send("hours", key, times...) } }
	unsent := func(index int) step { return func(h *history) { h.Calls = slices.Delete(h.Calls, index, index+1) } }
	notStored := func(h *history) { h.Messages = nil }
	rewound := failure("servers", rewindAll, 10_000, 13_000)
	repeatAfterRewind := func(elected int) step {
		return all(repeatAround("servers", rewindAll, 0, 3000), func(h *history) { h.Faults[0].Elected = ms(elected) })
	}
	sentAndDeadAt := func(at int) step {
		return func(h *history) {
			h.send("police", "flood", 20_000)
			h.Dead[1], h.DeadAt = "overflow", map[int]time.Duration{1: ms(at)}
		}
	}
	fiveASecond := limit{Algorithm: slidingWindow, Count: 5, Period: time.Second}
	briefRate := newLimit("window", setRate, fiveASecond, 1000, 4000)
	// The window lets out twice the rate of the bucket that follows it.
	afterBusyWindow := all(newLimit("bucket", changeLimit, limit{Algorithm: slidingWindow, Count: 2, Period: time.Second}, 0, 0),
		sent("bucket", 0, 0, 1000, 1000, 2000, 2000, 3000, 3000, 4000, 4000),
		newLimit("bucket", changeLimit, limit{Algorithm: tokenBucket, Count: 1, Period: time.Second, Burst: 6}, 4500, 4500))
	fiveAtOnce := sent("bucket", 5000, 5000, 5000, 5000, 5000)
	lowered := newLimit("leaky", changeLimit, burstOf3, 1000, 1000)
	for _, c := range []struct {
		name, want string
		make       func(*history)
	}{
		{"one late call", "", func(h *history) { h.send("smooth", "", 0, 120, 200, 300) }},
		{"a short gap", "over", func(h *history) { h.send("smooth", "", 0, 5000, 5077) }},
		{"a little fast for long", "over", func(h *history) { h.send("smooth", "", 0, 95, 190, 285, 380, 475) }},
		{"two routes on one budget", "over", func(h *history) { h.send("smooth", "", 0); h.send("shared", "", 50) }},
		{"a burst, then the rate", "", func(h *history) { h.send("bucket", "", 0, 0, 0, 1000, 9000, 9000, 9000) }},
		{"a burst that quiet has enlarged", "over", func(h *history) { h.send("bucket", "", 0, 9000, 9000, 9000, 9000) }},
		{"a window for each key", "", func(h *history) { h.send("window", "a", 0, 1, 60_000); h.send("window", "b", 0, 1) }},
		{"an overspent window", "over", func(h *history) { h.send("window", "a", 0, 1, 59_000) }},
		{"a retry beyond the limit", "over", func(h *history) { h.send("smooth", "", 0); h.Calls[0].Failed = true; h.again(1, 10) }},
		{"calls in flight at a thaw", "", atThaw("worker1", 5000, 5001, 5002)},
		{"more than can be in flight", "over", atThaw("worker1", 5000, 5001, 5002, 5003)},
		{"another worker's thaw", "over", atThaw("worker2", 5000, 5001)},

		{"cut off, within the lease", "", func(h *history) { h.send("a", "", 2500); h.fail("worker1", stall, 0, 5000) }},
		{"cut off, past the lease", "no lease", func(h *history) { h.send("a", "", 2600); h.fail("worker1", stall, 0, 5000) }},

		{"never sent", "lost", func(h *history) { h.send("a", "", 0); h.Calls = nil }},
		{"only refused", "lost", func(h *history) { h.send("a", "", 0); h.Calls[0].Failed = true }},
		{"never published", "invented", func(h *history) { h.again(7, 0) }},
		{"a flood overflows", "", func(h *history) { h.send("police", "flood", 0); h.Calls, h.Dead[1] = nil, "overflow" }},
		{"a calm key overflows", "dead letter", func(h *history) { h.send("police", "calm", 0); h.Calls, h.Dead[1] = nil, "overflow" }},
		{"both sent and dead", "dead letter", func(h *history) { h.send("police", "flood", 0); h.Dead[1] = "overflow" }},

		{"a repeat at a crash", "", repeatAround("worker1", kill, 10_100, 11_000)},
		{"a repeat at a server's crash", "", repeatAround("server2", kill, 9000, 9500)},
		{"a repeat from long before a crash", "repeat", repeatAround("worker1", kill, 12_000, 13_000)},
		{"a repeat from after a crash", "repeat", repeatAround("worker1", kill, 9000, 9500)},
		{"a repeat at another's crash", "repeat", repeatAround("worker2", kill, 10_100, 11_000)},
		{"a repeat at a clean stop", "repeat", repeatAround("worker1", stop, 10_100, 11_000)},
		{"a new key for a repeat", "key", func(h *history) { repeatAround("worker1", kill, 10_100, 11_000)(h); h.Calls[1].IdempotencyKey = "new" }},
		{"one key for two messages", "key", func(h *history) { h.send("a", "", 0, 1); h.Calls[1].IdempotencyKey = "key1" }},

		{"started together", "", func(h *history) { h.send("a", "", 10, 0) }},
		{"overtaken", "order", func(h *history) { h.send("a", "", 100, 0) }},
		{"overtaken when ordered", "order", func(h *history) { h.send("ordered", "", 10, 0); h.fail("worker1", kill, 20, 30) }},
		{"ahead of a retry", "order", func(h *history) { h.send("ordered", "", 0, 10); h.Calls[0].Failed = true; h.again(1, 20) }},

		{"a rate that was set", "", all(briefRate, sent("window", 0, 1, 2000, 2001, 2002))},
		{"more than the rate that was set", "over", all(briefRate, sent("window", 2000, 2001, 2002, 2003, 2004, 2005))},
		{"a quota that a rate has refilled", "over", all(briefRate, sent("window", 0, 1, 20_000))},
		{"a quota that forgot what was spent meanwhile", "over", all(briefRate, sent("window", 2000, 2001, 20_000))},
		{"a new limit before it was set", "over", all(briefRate, sent("window", 0, 1, 900))},
		{"the old limit, until the file is read", "", all(lowered, sent("leaky", 5000, 5100, 5200, 5300, 5400))},
		{"the old limit, for too long", "over", all(lowered, sent("leaky", 7000, 7100, 7200, 7300))},
		{"the old limit, after a stall", "", all(lowered, failure("worker1", stall, 500, 4000), sent("leaky", 7000, 7100, 7200, 7300))},
		{"a window that forgot a bucket's calls", "over", all(newLimit("leaky", changeLimit, twoAMinute, 1000, 1000), sent("leaky", 0, 100, 20_000))},
		{"a new limit's own burst", "", all(newLimit("bucket", changeLimit, fiveASecond, 10, 10), sent("bucket", 0, 0, 0, 20, 20))},
		{"a bucket that pays only for a busy window's last calls", "", all(afterBusyWindow, fiveAtOnce)},
		{"a bucket that does not pay for those", "over", all(afterBusyWindow, fiveAtOnce, sent("bucket", 5000))},
		{"a bucket that forgot its own calls after a window", "over", all(afterBusyWindow, fiveAtOnce, sent("bucket", 6500, 6500, 6500))},
		{"a bucket that forgot a window's calls", "over", all(newLimit("window", changeLimit, burstOf3, 10, 10), sent("window", 0, 0, 20, 20))},

		{"far away, and sending", "", all(sent("a", 4000), failure("workers", distance, 0, 5000))},
		{"a repeat far away", "repeat", repeatAround("workers", distance, 9000, 11_000)},
		{"a repeat during the election after a server's crash", "", repeatAround("server2", kill, 2000, 2500)},
		{"a repeat after that election", "repeat", repeatAround("server2", kill, 500, 900)},
		{"a repeat at a partition", "", repeatAround("server1", partition, 9000, 11_000)},
		{"a repeat at a full store", "repeat", repeatAround("servers", fillStore, 9000, 20_000)},
		{"a repeat at a stop with a full store", "", all(repeatAround("servers", fillStore, 9000, 20_000), failure("worker1", stop, 19_000, 19_500))},
		{"a repeat at a crash with room again", "repeat", all(repeatAround("servers", fillStore, 9000, 20_000), failure("worker1", kill, 25_000, 26_000))},

		{"a message that NATS forgot", "", all(sent("a", 11_000), notStored, rewound)},
		{"a message gone from before a rewind", "invented", all(sent("a", 5000), notStored, rewound)},
		{"a message gone at one server's rewind", "invented", all(sent("a", 11_000), notStored, failure("server1", rewind, 10_000, 13_000))},
		{"spending that NATS forgot", "", all(sent("window", 11_000, 20_000, 20_001), rewound)},
		{"spending from before a rewind", "over", all(sent("window", 5000, 20_000, 20_001), rewound)},
		{"sent before a consumer could tell of a rewind", "", repeatAfterRewind(7100)},
		{"sent long after a consumer could tell", "repeat", repeatAfterRewind(6900)},
		{"a dead letter whose ack NATS forgot", "", all(sentAndDeadAt(9500), rewound)},
		{"a dead letter from before a rewind", "dead letter", all(sentAndDeadAt(8000), rewound)},
		{"skipped after a rewind", "lost", all(sent("a", 20_000), func(h *history) { h.Calls = nil }, rewound)},

		{"sent when due", "", all(sent("later", 1000), dueAt(1000))},
		{"sent before it is due", "early", all(sent("later", 999), dueAt(1000))},
		{"within the hours", "", all(inZone("india", 0, 60_010, 120_000), inZone("nepal", 60_000))},
		{"after the hours", "hours", inZone("india", 60_030)},
		{"before the hours", "hours", inZone("india", 119_999)},
		{"in another zone's hours", "hours", inZone("nepal", 30_000)},
		{"frozen as the hours closed", "", all(inZone("india", 65_000), failure("worker1", freeze, 59_000, 65_000))},
		{"frozen after the hours closed", "hours", all(inZone("india", 65_000), failure("worker1", freeze, 61_000, 65_000))},
		{"superseded", "", all(sent("collapsing", 0, 100), unsent(0))},
		{"a key's last message is dropped", "lost", all(sent("collapsing", 0, 100), unsent(1))},
		{"an older message comes last", "stale", all(sent("collapsing", 100, 0), failure("worker1", kill, 50, 60))},
		{"an older message was in flight at a freeze", "", all(sent("collapsing", 5000, 4500), failure("worker1", freeze, 4000, 5000))},

		{"a retry after a timeout", "", retryOfHungCall(5000)},
		{"a retry while the call hangs", "overlap", retryOfHungCall(4000)},
		{"a successor's call while the call hangs", "", all(retryOfHungCall(4900), failure("worker1", cut, 4000, 4500))},
		{"flowing beside a hanging line", "", all(failure("a.stuck", hang, 0, 8000), steady(2000, 4000, 6000))},
		{"held up by a hanging line", "idle", all(failure("a.stuck", hang, 0, 8000), steady(2000, 6000))},
		{"held up by a crash", "", all(failure("a.stuck", hang, 0, 8000), steady(2000, 6000), failure("worker2", kill, 2100, 2200))},
		{"moved during a partition", "", all(failure("server1", partition, 0, 20_000), steady(12_000))},
		{"idle for a whole partition", "idle", all(failure("server1", partition, 0, 20_000), steady(21_000))},
	} {
		h := history{Offered: map[int]message{}, Dead: map[int]string{}, Raised: time.Hour}
		c.make(&h)
		slices.SortStableFunc(h.Calls, func(a, b call) int { return cmp.Compare(a.At, b.At) })
		found := check(h, madeUpRules).violations
		if kinds := fmt.Sprint(slices.Sorted(maps.Keys(found))); kinds != "["+c.want+"]" {
			t.Errorf("%s: found %v, not [%s]", c.name, found, c.want)
		}
	}
}
