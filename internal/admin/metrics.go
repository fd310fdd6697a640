package admin

import (
	"context"
	"net/http"
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/stats"
)

// natsTimeout is the longest that a scrape waits for NATS.
const natsTimeout = time.Second

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("shaper_"+name, help, labels, nil)
}

// No metric has a key as a label: keys are users' data, and there can be millions.
var (
	buildInfo   = describe("build_info", "Always 1, with the version as a label.", "version", "goversion")
	ready       = describe("ready", "1 while /readyz is 200.")
	configValid = describe("config_valid", "0 while the file on disk is one that the worker refused.")
	logDropped  = describe("dropped_log_lines_total", "Log lines lost because stderr was unread, closed or full.")

	received     = describe("received_messages_total", "Messages taken from the source.", "route")
	messages     = describe("messages_total", "Messages settled, by outcome.", "route", "outcome")
	deadLettered = describe("dead_lettered_messages_total", "Messages dead-lettered, by reason.", "route", "reason")
	lost         = describe("lost_messages_total", "Waiting messages that the source itself removed.", "route")
	calls        = describe("calls_total", "Calls to the sink, retries and probes included.", "route")
	failed       = describe("failed_calls_total", "Calls that failed.", "route")
	throttled    = describe("throttled_calls_total", "Calls that the receiver throttled.", "route")
	wait         = describe("wait_seconds", "Time from publication to the first call.", "route")
	refused      = describe("refused_callers_total", "Requests to this worker's listener that it answered itself, with no call.", "route")
	callTime     = describe("call_duration_seconds", "Time that calls took.", "route")

	routeState  = describe("route_state", "1 for the route's state on this worker, and 0 for the others.", "route", "state")
	backlog     = describe("backlog", "Messages not yet settled: in the source, in memory, parked and in flight.", "route")
	oldestWait  = describe("oldest_wait_seconds", "Age of the oldest message that waits.", "route")
	scheduled   = describe("scheduled_messages", "Messages that are not yet due. They are not in the backlog.", "route")
	held        = describe("held_messages", "Messages of the backlog in lines with trouble of their own, or outside their hours.", "route")
	unheldWait  = describe("oldest_unheld_wait_seconds", "The longest wait, leaving out the time for which its line was held.", "route")
	hungCalls   = describe("hung_calls", "Calls in flight that have gone unanswered for far longer than is usual.", "route")
	callers     = describe("waiting_callers", "Requests that wait for their turn at this worker's listener.", "route")
	parked      = describe("parked_messages", "Messages of the backlog that are parked.", "route")
	inFlight    = describe("in_flight", "Calls in flight.", "route")
	lines       = describe("lines", "Lines with messages.", "route")
	linesIn     = describe("lines_in_state", "Lines by what holds each back: sound, paused, throttled, outage, no_entry or blocked.", "route", "state")
	limitRate   = describe("limit_per_second", "The rate in force; of a keyed limit, for each key.", "route", "limit")
	deadLetters = describe("dead_letters", "Dead letters stored. Every worker reports the same.", "route")
)

func metricsHandler(source Source, version string) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{source, version}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// collector reads the worker's Status at each scrape, so metrics add no work for each message.
type collector struct {
	source  Source
	version string
}

// Describe describes nothing, so that registering the collector makes no request to NATS.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	s := scrape(metrics)
	s.gauge(buildInfo, 1, c.version, runtime.Version())
	s.flag(ready, c.source.Ready() == nil)
	s.flag(configValid, c.source.ConfigValid())
	s.counter(logDropped, c.source.DroppedLogLines())
	routes := c.source.Status().Routes
	for _, route := range routes {
		s.totals(route.Name, route.Totals)
		s.gauges(route)
	}
	for name, count := range c.deadLetters(routes) {
		s.gauge(deadLetters, float64(count), name)
	}
}

// deadLetters returns nothing while NATS cannot say: a zero would end an alert.
func (c collector) deadLetters(routes []stats.Route) map[string]uint64 {
	space, ok := c.source.Space()
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), natsTimeout)
	defer cancel()
	counts, err := deadletter.Look(space).Counts(ctx)
	if err != nil {
		return nil
	}
	for _, route := range routes {
		counts[route.Name] += 0 // A route with no dead letters reports zero.
	}
	return counts
}

// scrape receives the metrics of one request.
type scrape chan<- prometheus.Metric

func (s scrape) totals(route string, t stats.Totals) {
	s.counter(received, t.Received, route)
	s.counter(messages, t.Delivered, route, "delivered")
	s.counter(messages, t.Dropped, route, "dropped")
	s.counter(messages, t.DeadLettered, route, "dead_lettered")
	for _, reason := range message.Reasons {
		s.counter(deadLettered, t.DeadLetteredBy[string(reason)], route, string(reason))
	}
	s.counter(lost, t.Lost, route)
	s.counter(calls, t.Calls, route)
	s.counter(failed, t.Failed, route)
	s.counter(throttled, t.Throttled, route)
	s.histogram(wait, t.Wait, route)
	s.histogram(callTime, t.CallTime, route)
}

func (s scrape) gauges(r stats.Route) {
	for _, state := range stats.States {
		s.flag(routeState, state == r.State, r.Name, string(state))
	}
	if r.Callers != nil {
		s.gauge(callers, float64(r.Callers.Waiting), r.Name)
		s.counter(refused, r.Callers.Refused, r.Name)
	}
	if r.State == stats.StateStandby {
		return // Only the route's worker knows the rest.
	}
	s.gauge(backlog, float64(r.Backlog), r.Name)
	s.gauge(oldestWait, r.OldestWaitSeconds, r.Name)
	s.gauge(scheduled, float64(r.Scheduled), r.Name)
	s.gauge(held, float64(r.Held), r.Name)
	s.gauge(unheldWait, r.OldestUnheldWaitSeconds, r.Name)
	s.gauge(hungCalls, float64(r.HungCalls), r.Name)
	s.gauge(parked, float64(r.Parked), r.Name)
	s.gauge(inFlight, float64(r.InFlight), r.Name)
	s.gauge(lines, float64(r.Lines), r.Name)
	s.gauge(linesIn, float64(r.LinesIn.Sound), r.Name, "sound")
	s.gauge(linesIn, float64(r.LinesIn.Paused), r.Name, "paused")
	s.gauge(linesIn, float64(r.LinesIn.Throttled), r.Name, "throttled")
	s.gauge(linesIn, float64(r.LinesIn.Outage), r.Name, "outage")
	s.gauge(linesIn, float64(r.LinesIn.NoEntry), r.Name, "no_entry")
	s.gauge(linesIn, float64(r.LinesIn.Blocked), r.Name, "blocked")
	for _, limit := range r.Limits {
		if limit.PerSecond > 0 { // A rate that is looked up has no one value.
			s.gauge(limitRate, limit.PerSecond, r.Name, limit.Name)
		}
	}
}

func (s scrape) counter(desc *prometheus.Desc, value uint64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), labels...)
}

func (s scrape) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func (s scrape) flag(desc *prometheus.Desc, set bool, labels ...string) {
	value := 0.0
	if set {
		value = 1
	}
	s.gauge(desc, value, labels...)
}

func (s scrape) histogram(desc *prometheus.Desc, h stats.Histogram, labels ...string) {
	buckets := make(map[float64]uint64, len(stats.HistogramBounds))
	var count uint64
	for i, n := range h.Counts {
		count += n
		if i < len(stats.HistogramBounds) {
			buckets[stats.HistogramBounds[i].Seconds()] = count
		}
	}
	s <- prometheus.MustNewConstHistogram(desc, count, h.SumSeconds, buckets, labels...)
}
