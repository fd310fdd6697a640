package main

import (
	"fmt"
	"strings"
	"time"
)

// No machine reaches this rate and burst, so an "open" limit is checked for every message and holds none back.
const (
	openRate  = 10_000_000
	openBurst = 1_000_000
)

func limit(algorithm, rate string, keys ...string) string {
	return fmt.Sprintf("[[route.limit]]\nalgorithm = %q\nrate = %q\n%s\n", algorithm, rate, strings.Join(keys, "\n"))
}

const keyed = `key = "KEY"`

// noHistory is for the rows that show what history costs, since every other row has it on.
const noHistory = "[history]\nenabled = false"

var (
	open       = fmt.Sprint(openRate, "/s")
	burst      = fmt.Sprint("burst = ", openBurst)
	openLimit  = limit("token_bucket", open, burst)
	keyedLimit = limit("token_bucket", open, burst, keyed)
	// An open bucket is full again at once, and its key forgotten. This one stays in memory for 9 s,
	// which is too short to be stored.
	remembered = limit("fixed_window", "100,000,000/9s", `align = "first_message"`, keyed)
	quota      = limit("fixed_window", "1,000,000,000/day", `margin = "0s"`)
	keyedQuota = limit("fixed_window", "10,000,000/day", `margin = "0s"`, keyed)
	// hourly lets one message of each key out, and so parks the rest.
	hourly = limit("leaky_bucket", "1/h", keyed)
	shared = strings.Replace(openLimit, "[[route.limit]]", "[[shared_limit]]\nname = \"all\"", 1)
)

// police lets one message in, and treats the rest as overflow.
func police(overflow string) string {
	return limit("token_bucket", "1/h", "burst = 1", fmt.Sprintf("overflow = %q", overflow))
}

// Enough messages for about two seconds of each path.
const (
	calls     = 100_000
	stored    = 200_000
	published = 350_000
	// manyWindows is several times what a route holds un-acked, so that it has to park.
	manyWindows = 20_000
)

// The distances of the far/ rows.
const (
	farNATS = 20 * time.Millisecond
	farAPI  = 100 * time.Millisecond
)

// rows run in this order. Most features are measured with the nats sink, because the cheapest sink
// hides the least of a feature's cost.
var rows = []row{
	{name: "stream/http", messages: calls, sink: toHTTP, hasReference: true},
	{name: "stream/jetstream", messages: stored, sink: toJetStream, hasReference: true},
	{name: "core/nats", messages: 1_000_000, core: true, sink: toNATS, hasReference: true},
	{name: "stream/nats", messages: published, sink: toNATS, hasReference: true},
	{name: "stream/file", messages: stored, sink: toFile},
	{name: "core/http", messages: calls, core: true, sink: toHTTP, hasReference: true},
	{name: "core/jetstream", messages: stored, core: true, sink: toJetStream, hasReference: true},
	{name: "core/file", messages: published, core: true, sink: toFile},

	{name: "no_history/core/nats", messages: 1_000_000, core: true, sink: toNATS, tables: noHistory, against: "core/nats"},
	{name: "no_history/keys/1000", messages: published, sink: toNATS, keys: 1000, keyBy: byHeader, limits: remembered, tables: noHistory, against: "keys/1000"},

	{name: "algorithm/leaky_bucket", messages: published, sink: toNATS, limits: limit("leaky_bucket", open)},
	{name: "algorithm/token_bucket", messages: published, sink: toNATS, limits: openLimit},
	{name: "algorithm/fixed_window", messages: published, sink: toNATS, limits: limit("fixed_window", open)},
	{name: "algorithm/sliding_window", messages: published, sink: toNATS, limits: limit("sliding_window", open)},

	{name: "keys/1", messages: published, sink: toNATS, keys: 1, keyBy: byHeader, limits: remembered},
	{name: "keys/1000", messages: published, sink: toNATS, keys: 1000, keyBy: byHeader, limits: remembered, hasReference: true},
	{name: "keys/1000000", messages: 1_000_000, sink: toNATS, keys: 1_000_000, keyBy: byHeader, limits: remembered, hasReference: true},
	{name: "keys/subject", messages: published, sink: toNATS, keys: 1000, keyBy: bySubject, limits: keyedLimit},
	{name: "keys/header", messages: published, sink: toNATS, keys: 1000, keyBy: byHeader, limits: keyedLimit},
	{name: "keys/json", messages: published, sink: toNATS, keys: 1000, keyBy: byJSON, limits: keyedLimit},

	{name: "body/100B", messages: calls, sink: toHTTP, size: 100},
	{name: "body/10KB", messages: 20_000, sink: toHTTP, size: 10_000, hasReference: true},
	{name: "body/500KB", messages: 1000, sink: toHTTP, size: 500_000},

	{name: "limits/stacked", messages: published, sink: toNATS, keys: 1000, limits: limit("leaky_bucket", open) + keyedLimit + limit("sliding_window", open, keyed)},
	{name: "limits/shared", messages: published, sink: toNATS, routes: 4, tables: shared, route: `shared_limits = ["all"]`},
	{name: "quota/1", messages: published, sink: toNATS, limits: quota},
	{name: "quota/1000", messages: published, sink: toNATS, keys: 1000, limits: keyedQuota},
	{name: "quota/200000", messages: 200_000, sink: toNATS, keys: 200_000, keyBy: byHeader, limits: keyedQuota},
	{name: "ordered/nats", messages: published, sink: toNATS, keys: 1000, route: keyed + "\nordered = true"},
	{name: "ordered/http", messages: calls, sink: toHTTP, keys: 1000, route: keyed + "\nordered = true"},

	{name: "park/1", messages: stored, minMessages: manyWindows, sink: toNATS, limits: hourly, speed: park},
	{name: "park/1000", messages: stored, minMessages: manyWindows, sink: toNATS, keys: 1000, limits: hourly, speed: park},
	{name: "readback/1", messages: stored, minMessages: manyWindows, sink: toNATS, limits: hourly, speed: readBack},
	{name: "readback/1000", messages: stored, minMessages: manyWindows, sink: toNATS, keys: 1000, limits: hourly, speed: readBack},
	{name: "collapse/1000", messages: 1_000_000, minMessages: manyWindows, sink: toNATS, keys: 1000, route: collapsing, limits: limit("leaky_bucket", "1/h"), speed: collapse},
	{name: "flood/drop", messages: published, sink: toNATS, limits: police("drop"), speed: dropFlood},
	{name: "flood/dead_letter", messages: stored, sink: toNATS, limits: police("dead_letter"), speed: deadLetterFlood, against: "stream/jetstream"},
	{name: "dlq/replay", messages: 100_000, sink: toNATS, limits: police("dead_letter"), speed: replay, against: "stream/jetstream"},

	{name: "http/retry_a_tenth", messages: calls, sink: toHTTP, refuseEvery: 10, route: `retry.backoff = "10ms"`},
	{name: "http/batch_of_100", messages: published, sink: toHTTP, sinkKeys: `batch = { size = 100, wait = "10ms" }`},
	{name: "http/tls", messages: calls, sink: toHTTPS, sinkKeys: `tls_ca = "ca.pem"`, hasReference: true},
	{name: "http/tls_http2", messages: calls / 2, sink: toHTTP2, sinkKeys: `tls_ca = "ca.pem"`, hasReference: true},
	{name: "bare/tls_http2", messages: calls, sink: toHTTP2, reference: true, bare: true, against: "http/tls_http2"},
	{name: "http/keys", messages: calls, sink: toHTTP, keys: 1000, limits: keyedLimit},
	{name: "http/lookup_and_sign", messages: calls, sink: toHTTP, keys: 1000, route: withLookup, limits: keyedLimit, sinkKeys: signed},
	{name: "send/http", messages: calls, minMessages: manyWindows, sink: toHTTP, speed: sendFile},
	{name: "routes/200", messages: published, sink: toNATS, routes: 200, hasReference: true},
	{name: "far/nats", messages: calls, sink: toHTTP, roundTrip: farNATS, hasReference: true},
	{name: "far/nats_and_api", messages: 2 * calls, sink: toHTTP, roundTrip: farNATS, answerAfter: farAPI},

	{name: "pace/100000/stream/nats", messages: 300_000, sink: toNATS, pace: 100_000, figures: pace},
	{name: "pace/100000/core/nats", messages: 300_000, core: true, sink: toNATS, pace: 100_000, figures: pace},
	{name: "pace/5000/stream/http", messages: 10_000, sink: toHTTP, pace: 5000, figures: pace},
	{name: "pace/5000/far", messages: 50_000, sink: toHTTP, pace: 5000, roundTrip: farNATS, answerAfter: farAPI, figures: pace},
	{name: "reference/pace/5000/stream/http", messages: 10_000, sink: toHTTP, pace: 5000, figures: pace, reference: true},
	{name: "gaps/1000/stream/http", messages: 3000, sink: toHTTP, pace: 1000, figures: gaps},
	{name: "reference/gaps/1000/stream/http", messages: 3000, sink: toHTTP, pace: 1000, figures: gaps, reference: true},
	{name: "gaps/1000/tenants", messages: 3000, sink: toHTTP, pace: 1000, keys: 1000, route: withLookup, sinkKeys: ownToken, figures: gaps},
	{name: "gaps/1000/tenants_changing", messages: 3000, sink: toHTTP, pace: 1000, keys: 1000, route: withLookup, sinkKeys: ownToken, figures: gapsWhileEntriesChange},
	{name: "latency/stream/http", messages: 600, sink: toHTTP, figures: latency},
	{name: "latency/core/nats", messages: 600, core: true, sink: toNATS, figures: latency},
	{name: "callers/rate", messages: 600_000, minMessages: 3000, sink: toHTTP, figures: callerRates},
	{name: "callers/latency", messages: 30_000, sink: toHTTP, figures: callerLatency},
	{name: "dlq/purge_every_second", messages: 100_000, sink: toNATS, keys: 2, route: keyed, limits: police("dead_letter"), figures: purgeEverySecond},
	{name: "idle/200_routes", sink: toHTTP, routes: 200, figures: idle},
	{name: "start/1_route", messages: 1, sink: toHTTP, figures: startUp},
	{name: "start/1000_routes_embedded", messages: 1000, minMessages: 1000, sink: toHTTP, routes: 1000, embedded: true, figures: startEmbedded},

	{name: "scale/backlog/10000", messages: 10_000, sink: toHTTP, pace: 1000, figures: backlog},
	{name: "scale/backlog/1000000", messages: 1_000_000, sink: toHTTP, pace: 1000, figures: backlog},
	{name: "scale/routes/40_backlogs", messages: 160_000, size: 10_000, sink: toHTTP, routes: 40, pace: 50, figures: backlog},
	{name: "scale/routes/60_taken_over", messages: 180_000, minMessages: 6000, size: 10_000, sink: toHTTP, routes: 60, pace: 5, bytesPerSecond: 200e6 / 8, figures: takeover},
	{name: "scale/delayed/1000000", messages: 1_000_000, minMessages: manyWindows, sink: toHTTP, route: tomorrow, figures: delayed},
	{name: "scale/delayed/10000000", messages: 10_000_000, minMessages: manyWindows, sink: toHTTP, route: tomorrow, figures: delayed},
	{name: "scale/parked/300000", messages: 300_000, minMessages: manyWindows, sink: toHTTP, limits: hourly, figures: besideParked},
	{name: "scale/parked/3000000", messages: 3_000_000, minMessages: manyWindows, sink: toHTTP, limits: hourly, figures: besideParked},
	{name: "scale/tenants/100000", messages: 100_000, sink: toHTTP, keys: 100_000, route: withLookup, limits: ownRate, sinkKeys: ownToken, figures: manyTenants},
	{name: "scale/tenants/1000000", messages: 1_000_000, sink: toHTTP, keys: 1_000_000, route: withLookup, limits: ownRate, sinkKeys: ownToken, figures: manyTenants},
	{name: "scale/endpoints/10000", messages: 30_000, sink: toHTTPS, keys: 10_000, route: withLookup, limits: keyedLimit, url: ownURL, sinkKeys: signed + onLoopback, figures: manyEndpoints},
	{name: "scale/send/100000", messages: 100_000, minMessages: manyWindows, sink: toHTTP, figures: sendFigures},
	{name: "scale/send/1000000", messages: 1_000_000, minMessages: manyWindows, sink: toHTTP, figures: sendFigures},
	{name: "scale/history/full", messages: 8_000_000, core: true, withIDs: true, sink: toNATS, figures: traceOne},
	{name: "scale/keys/200000", messages: 200_000, sink: toNATS, keys: 200_000, keyBy: byHeader, limits: keyedQuota, figures: manyKeys},
	{name: "scale/keys/2000000", messages: 2_000_000, sink: toNATS, keys: 2_000_000, keyBy: byHeader, limits: keyedQuota, figures: manyKeys},
}
