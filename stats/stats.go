// Package stats declares what a worker reports about itself and its routes. Start at [Worker], which
// shaper.Worker.Status returns. The status command, the metrics and the dashboard are all made from it.
//
// A report holds no message body, header or secret. A figure that a worker may be unable to work out is
// a pointer, which is then nil.
package stats

import (
	"maps"
	"time"
)

// Worker is one worker's report. It holds no message body and no secret.
type Worker struct {
	Worker string `json:"worker"`
	// Problem is why the worker is not ready. It is empty while the worker is ready.
	Problem string `json:"problem,omitempty"`
	// ConfigRefused is set while the worker runs an earlier configuration, because the latest was refused.
	ConfigRefused bool `json:"config_refused,omitempty"`
	// Routes has every route of the worker's Config, also those that run elsewhere.
	Routes []Route `json:"routes"`
}

// State says in one word what a route is doing.
type State string

// The states of a route.
const (
	StateIdle      State = "idle"      // nothing waits
	StateFlowing   State = "flowing"   // messages leave as they come
	StateScheduled State = "scheduled" // messages wait only for their time, or for the route's hours
	StateKeysHeld  State = "keys_held" // single keys are paused, throttled or down, and the others flow
	StatePacing    State = "pacing"    // messages wait for a limit
	StateSaturated State = "saturated" // messages wait for calls in flight
	StateRetrying  State = "retrying"  // messages wait for their next attempt
	StateThrottled State = "throttled" // the receiver asked to slow down
	StateOutage    State = "outage"    // the receiver is down
	StatePaused    State = "paused"    // an operator paused it
	StateBlocked   State = "blocked"   // NATS, or a full store, holds it back
	StateStarting  State = "starting"  // it is being taken over or handed over
	StateStandby   State = "standby"   // it is not this worker's to run
)

// States lists every State.
var States = []State{
	StateIdle, StateFlowing, StateScheduled, StateKeysHeld, StatePacing, StateSaturated, StateRetrying, StateThrottled, StateOutage,
	StatePaused, StateBlocked, StateStarting, StateStandby,
}

// Route is one route as one worker sees it. In StateStandby only the names, Worker and Totals
// are set.
type Route struct {
	Name string `json:"name"`
	ID   string `json:"id"`
	// Worker holds the route's lease. It is empty if none does.
	Worker string `json:"worker"`
	State  State  `json:"state"`
	// HeldBy says in plain words what holds the route back. It may quote a key.
	HeldBy string `json:"held_by,omitempty"`

	// RateIn and RateOut are messages a second over the last few seconds: published, and sent.
	RateIn  float64 `json:"rate_in"`
	RateOut float64 `json:"rate_out"`
	Limits  []Limit `json:"limits"`

	// Backlog counts all that is not settled: in the source, in memory, parked and in flight.
	Backlog int64 `json:"backlog"`
	Parked  int64 `json:"parked"`
	// Scheduled counts the messages that are not yet due. They are not in Backlog.
	Scheduled int64 `json:"scheduled"`
	InFlight  int   `json:"in_flight"`
	Lines     int   `json:"lines"`
	// Keyed is set if the route can have more than one line.
	Keyed bool `json:"keyed"`
	// Unread is the part of Backlog that is still only in the source, and so is not yet counted by key.
	Unread int64 `json:"unread"`
	// Held is the part of Backlog that waits in lines with trouble of their own, or for its hours.
	Held int64 `json:"held"`
	// HungCalls counts the calls in flight that have gone unanswered for far longer than is usual, and
	// LongestCallSeconds is the age of the oldest call in flight.
	HungCalls          int     `json:"hung_calls"`
	LongestCallSeconds float64 `json:"longest_call_seconds"`
	// LinesIn splits Lines by what holds each one back, apart from what holds back the whole route.
	LinesIn LineStates `json:"lines_in"`
	// OldestWaitSeconds is the age of the oldest message that waits.
	OldestWaitSeconds float64 `json:"oldest_wait_seconds"`
	// OldestUnheldWaitSeconds is like OldestWaitSeconds, but leaves out the time for which a line was Held.
	OldestUnheldWaitSeconds float64 `json:"oldest_unheld_wait_seconds"`
	// DrainSeconds estimates when the backlog will be gone, if nothing more is published. It takes
	// every next attempt to succeed. It is nil when that cannot be worked out.
	DrainSeconds *float64 `json:"drain_seconds"`
	// BusiestKeys has a few of the lines that are in trouble, and then a few of the longest other lines.
	BusiestKeys []Key `json:"busiest_keys"`
	// TroubledKeys counts the lines that have a Key.Trouble, whether or not BusiestKeys lists them.
	TroubledKeys int `json:"troubled_keys"`

	// Callers is nil unless the route has an HTTP source. It is set in every State.
	Callers *Callers `json:"callers,omitempty"`

	Totals Totals `json:"totals"`
}

// Callers describes the requests that came to one worker's listener.
type Callers struct {
	Listen string `json:"listen"`
	// Waiting counts the requests whose calls have not started.
	Waiting int `json:"waiting"`
	// Refused counts the requests that the worker has answered itself since it started, with no call made.
	Refused uint64 `json:"refused"`
	// RefusedBy splits Refused by Shaper-Reason.
	RefusedBy map[string]uint64 `json:"refused_by"`
}

// LineStates counts a route's lines by their state.
type LineStates struct {
	Sound     int `json:"sound"`
	Paused    int `json:"paused"`
	Throttled int `json:"throttled"`
	Outage    int `json:"outage"`
	// NoEntry lines have a lookup entry that is missing or unusable.
	NoEntry int `json:"no_entry"`
	// Blocked lines have a dead letter that cannot be stored.
	Blocked int `json:"blocked"`
}

// Limit is a limit in force.
type Limit struct {
	// Name is the limit's name or, if it has none, its place among the route's limits, from 1.
	Name      string `json:"name"`
	Algorithm string `json:"algorithm"`
	Rate      string `json:"rate"`
	// PerSecond is Rate as a number. With a Key, it is the rate for each value. Where a lookup gives
	// the rate, Rate is its template and PerSecond is zero.
	PerSecond float64 `json:"per_second"`
	Key       string  `json:"key,omitempty"`
	Shared    bool    `json:"shared,omitempty"`
	// Cost is the limit's cost template. With one, Rate counts cost and not messages.
	Cost string `json:"cost,omitempty"`
	// Overridden is set while "rate set" is in force for the whole limit.
	Overridden bool `json:"overridden,omitempty"`
	// Budgets counts the keys whose spending is remembered.
	Budgets int `json:"budgets"`
}

// Key is one line of a route. Its Key field is users' data, and may hold any bytes.
type Key struct {
	Key     string `json:"key"`
	Waiting int64  `json:"waiting"`
	HeldBy  string `json:"held_by,omitempty"`
	// Trouble says in one word what is wrong with the line itself, such as "failing", "hanging", "throttled",
	// "outage" or "paused". It is empty for a line that only waits for a limit or for its turn.
	Trouble string `json:"trouble,omitempty"`
}

// Totals counts what this worker has done for a route since it started.
type Totals struct {
	Received     uint64 `json:"received"`
	Delivered    uint64 `json:"delivered"`
	Dropped      uint64 `json:"dropped"`
	DeadLettered uint64 `json:"dead_lettered"`
	// DeadLetteredBy splits DeadLettered by reason.
	DeadLetteredBy map[string]uint64 `json:"dead_lettered_by"`
	// Lost counts waiting messages that a stream's own retention removed.
	Lost uint64 `json:"lost"`

	Calls     uint64 `json:"calls"`
	Failed    uint64 `json:"failed"`
	Throttled uint64 `json:"throttled"`

	// Wait is the time from publication to the first call, and CallTime the time that calls took.
	Wait     Histogram `json:"wait"`
	CallTime Histogram `json:"call_time"`
}

// Clone returns a copy that shares nothing with t.
func (t *Totals) Clone() Totals {
	c := *t
	c.DeadLetteredBy = maps.Clone(t.DeadLetteredBy)
	return c
}

// HistogramBounds are the upper bounds of a Histogram's buckets.
var HistogramBounds = [...]time.Duration{
	time.Millisecond, 5 * time.Millisecond, 25 * time.Millisecond, 100 * time.Millisecond,
	250 * time.Millisecond, time.Second, 2500 * time.Millisecond, 10 * time.Second, 30 * time.Second,
	time.Minute, 5 * time.Minute, 30 * time.Minute, 3 * time.Hour, 24 * time.Hour,
}

// Histogram counts durations.
type Histogram struct {
	// Counts has one count for each bound, not cumulative, and a last one for all that is longer.
	Counts     [len(HistogramBounds) + 1]uint64 `json:"counts"`
	SumSeconds float64                          `json:"sum_seconds"`
}

// Observe counts one duration.
func (h *Histogram) Observe(d time.Duration) {
	i := 0
	for i < len(HistogramBounds) && d > HistogramBounds[i] {
		i++
	}
	h.Counts[i]++
	h.SumSeconds += float64(d) / float64(time.Second)
}
