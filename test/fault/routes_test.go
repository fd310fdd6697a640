//go:build linux

package fault

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// route is all that the test knows of one route: its part of the file, its traffic and its checks.
// A message's subject is in.ROUTE.KEY, and its body is a number that no other message has.
type route struct {
	name        string
	limit       limit
	sharesLimit bool
	// These are TOML: more keys of the route and of its limit, and a source other than in.ROUTE.*.
	settings, limitSettings, source string
	// hours end when the limits are raised.
	hours []string

	traffic []traffic
	checks  []routeCheck
	// steadyKeys always have messages, and never wait long for a limit.
	steadyKeys []string
}

const (
	day = 24 * time.Hour
	// concurrency is each sink's cap on calls in flight.
	concurrency = 8
)

var usualChecks = []routeCheck{allDelivered, startedInOrder}

// sharedLimit is the one limit that routes share.
var sharedLimit = limit{Algorithm: leakyBucket, Count: 30, Period: time.Second}

// Each route's traffic is near its limit, so that faults keep a backlog standing. The backlogs of
// keyed and ordered are longer than a worker holds in memory, so that they are parked.
var routes = []route{{
	name:    "smooth",
	limit:   limit{Algorithm: leakyBucket, Count: 40, Period: time.Second},
	traffic: []traffic{feed(400, 7, oneKey("all"))},
	checks:  usualChecks, steadyKeys: []string{"all"},
}, {
	name:    "keyed",
	limit:   limit{Algorithm: slidingWindow, Count: 3, Period: time.Second, PerKey: true},
	traffic: []traffic{feed(6000, 12, func(n int) string { return strconv.Itoa(n % 50) })},
	checks:  usualChecks, steadyKeys: []string{"0", "49"},
}, {
	name:     "ordered",
	limit:    limit{Algorithm: tokenBucket, Count: 10, Period: time.Second, Burst: 5, PerKey: true},
	settings: "key = '{subject.3}'\nordered = true",
	source:   "stream = 'IN', consumer = 'narrow'",
	traffic:  []traffic{feed(600, 6, func(n int) string { return strconv.Itoa(n % 7 % 4) })},
	checks:   []routeCheck{allDelivered, oneAtATime}, steadyKeys: []string{"0", "1", "2", "3"},
}, {
	// Two keys at a time get 240 messages each, so their quotas run out.
	name:    "quota",
	limit:   limit{Algorithm: slidingWindow, Count: 200, Period: day, PerKey: true},
	traffic: []traffic{feed(0, 6, func(n int) string { return strconv.Itoa(n/480*2 + n%2) })},
	checks:  usualChecks,
}, {
	name:  "left",
	limit: limit{Algorithm: slidingWindow, Count: 150, Period: 11 * time.Second}, sharesLimit: true,
	traffic: []traffic{feed(150, 2, oneKey("all"))},
	checks:  usualChecks,
}, {
	name: "right", sharesLimit: true,
	traffic: []traffic{feed(300, 4, oneKey("all"))},
	checks:  usualChecks, steadyKeys: []string{"all"},
}, {
	name:          "police",
	limit:         limit{Algorithm: tokenBucket, Count: 6, Period: time.Second, Burst: 8, PerKey: true},
	limitSettings: "overflow = 'dead_letter'",
	traffic:       []traffic{feed(0, 3, oneKey("flood")), trickle("calm")},
	checks:        []routeCheck{onlyOverflows("flood"), startedInOrder}, steadyKeys: []string{"calm"},
}, {
	name:    "changing",
	limit:   changingLimits[0],
	traffic: []traffic{feed(400, 2, oneKey("all"))},
	checks:  usualChecks,
}, {
	// Probes of a line in an outage go out of turn, so the order of this route is not checked.
	name:    "hanging",
	limit:   limit{Algorithm: leakyBucket, Count: 8, Period: time.Second, PerKey: true},
	traffic: []traffic{feed(40, 1, oneKey("stuck")), feed(40, 1, oneKey("healthy"))},
	checks:  []routeCheck{allDelivered}, steadyKeys: []string{"stuck", "healthy"},
}, {
	// Each worker alone is asked for the whole limit.
	name:     callersRoute,
	limit:    limit{Algorithm: leakyBucket, Count: 15, Period: time.Second},
	settings: "max_wait = '2s'",
	traffic:  []traffic{callEachWorker(9)},
	checks:   []routeCheck{calledOnce},
}, {
	name:     "later",
	limit:    limit{Algorithm: leakyBucket, Count: 14, Period: time.Second},
	settings: "not_before = '{header.Send-At}'",
	traffic:  []traffic{delayed},
	checks:   []routeCheck{allDelivered, neverEarly},
}, {
	// Each key gets a little more than it can send in its hours, so it is sending when they close.
	name:     "hours",
	limit:    limit{Algorithm: leakyBucket, Count: 9, Period: time.Second, PerKey: true},
	settings: "key = '{subject.3}'\ntimezone = '{header.Zone}'",
	hours:    evenMinutes(),
	traffic:  []traffic{zoned},
	checks:   []routeCheck{allDelivered, startedInOrder, inEvenMinutes},
}, {
	// Eight keys at a time get ten messages each, so some key's last message meets every fault.
	name:     "collapsing",
	limit:    limit{Algorithm: leakyBucket, Count: 8, Period: time.Second},
	settings: "collapse = { key = '{subject.3}', wait = '300ms', longest = '1s' }",
	traffic:  []traffic{feed(400, 5, func(n int) string { return strconv.Itoa(n/80*8 + n%8) })},
	checks:   []routeCheck{lastIsSentLast},
}, {
	name:     "tenants",
	limit:    tenantLimit,
	settings: "key = '{subject.3}'\nlookup = { bucket = 'tenants' }",
	traffic:  []traffic{feed(60, 2, func(n int) string { return strconv.Itoa(n % tenants) })},
	checks:   usualChecks, steadyKeys: []string{"0", "2"},
}}

const tenants = 3

var tenantLimit = limit{Algorithm: slidingWindow, Count: 3, Period: time.Second, PerKey: true, LookedUp: true}

// evenMinutes returns hours that open or close every minute, which is as often as hours can. A route's
// 64 spans last for 110 minutes in both zones.
func evenMinutes() (spans []string) {
	opens := time.Now().UTC().Add(zones["india"].offset).Truncate(2 * time.Minute)
	for ; len(spans) < 64; opens = opens.Add(2 * time.Minute) {
		spans = append(spans, opens.Format("15:04-")+opens.Add(time.Minute).Format("15:04"))
	}
	return spans
}

// changingLimits are what the route "changing" moves between. Their periods lie on both sides of the
// ten seconds above which a worker stores what it spends before it sends.
var changingLimits = []limit{
	{Algorithm: leakyBucket, Count: 10, Period: time.Second},
	{Algorithm: leakyBucket, Count: 14, Period: time.Second},
	{Algorithm: tokenBucket, Count: 8, Period: time.Second, Burst: 20},
	{Algorithm: slidingWindow, Count: 30, Period: 3 * time.Second},
	{Algorithm: slidingWindow, Count: 120, Period: 12 * time.Second},
}

// temporaryQuota is the rate that a command sets on the route "quota".
var temporaryQuota = limit{Algorithm: slidingWindow, Count: 2, Period: time.Second, PerKey: true}

// workerFile is a worker's configuration, apart from the routes.
type workerFile struct {
	worker, natsURL, receiverURL string
	// listen is where the worker takes callers.
	listen string
	// changing is the present limit of the route "changing".
	changing limit
	// speedUp multiplies every rate.
	speedUp int
}

func (f workerFile) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "nats.url = %q\nadmin.listen = '127.0.0.1:0'\n", f.natsURL)
	fmt.Fprintf(&text, "[[shared_limit]]\nname = 'shared'\n%s", sharedLimit.toml(f.speedUp))
	for _, r := range routes {
		fmt.Fprintf(&text, "\n[[route]]\nname = %q\n%s\n", r.name, r.settings)
		if r.hours != nil && f.speedUp == 1 {
			fmt.Fprintf(&text, "hours = ['%s']\n", strings.Join(r.hours, "', '"))
		} else if r.hours != nil {
			text.WriteString("hours = ['00:00-24:00']\n")
		}
		path, retry := "/{subject.2}/{subject.3}", "retry = { backoff = '50ms', max_backoff = '1s' }\n"
		if r.name == callersRoute {
			r.source, path, retry = fmt.Sprintf("type = 'http', listen = %q", f.listen), "", ""
		}
		fmt.Fprintf(&text, "source = { %s }\n", cmp.Or(r.source, "subjects = ['in."+r.name+".*']"))
		fmt.Fprintf(&text, "sink = { type = 'http', url = '%s', headers.Worker = %q, concurrency = %d, timeout = '5s' }\n",
			f.receiverURL+path, f.worker, concurrency)
		text.WriteString(retry)
		if r.sharesLimit {
			text.WriteString("shared_limits = ['shared']\n")
		}
		if r.name == "changing" {
			r.limit = f.changing
		}
		if r.limit != (limit{}) {
			fmt.Fprintf(&text, "[[route.limit]]\n%s%s\n", r.limit.toml(f.speedUp), r.limitSettings)
		}
	}
	return text.String()
}

func (l limit) rate() string { return fmt.Sprintf("%d/%.0fs", l.Count, l.Period.Seconds()) }

// toml sets no margin, so that a worker goes as near to the limit as it can.
func (l limit) toml(speedUp int) string {
	l.Count *= speedUp
	rate := l.rate()
	if l.LookedUp && speedUp == 1 {
		rate = "{lookup.rate|1000/s}" // A worker that fell back on the default would pass the limit.
	}
	text := fmt.Sprintf("algorithm = %q\nrate = %q\nmargin = '0s'\n", l.Algorithm, rate)
	if l.Burst > 0 {
		text += fmt.Sprintln("burst =", l.Burst)
	}
	if l.PerKey {
		text += "key = '{subject.3}'\n"
	}
	return text
}
