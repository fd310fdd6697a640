package simulate

import (
	"slices"
	"strconv"
	"time"

	"github.com/shaper/shaper/internal/chart"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
)

const (
	delivered = "delivered"
	dropped   = "dropped"
)

// Seconds is a duration whose JSON form is a number of seconds.
type Seconds time.Duration

// MarshalJSON implements json.Marshaler.
func (s Seconds) MarshalJSON() ([]byte, error) {
	return strconv.AppendFloat(nil, float64(s)/float64(time.Second), 'f', -1, 64), nil
}

func (s Seconds) String() string { return term.Duration(time.Duration(s)) }

// Outcome is what became of one message.
type Outcome struct {
	Route string `json:"route"`
	// Number is the message's place in its pattern or capture, from 1, or its sequence in its stream.
	Number    uint64    `json:"number"`
	Subject   string    `json:"subject"`
	Key       string    `json:"key,omitempty"`
	Published time.Time `json:"published"`
	Outcome   string    `json:"outcome"`
	Reason    string    `json:"reason,omitempty"`
	Detail    string    `json:"detail,omitempty"`
	// WaitSeconds runs from publication to the start of its call, or to its end if it had none.
	WaitSeconds Seconds `json:"wait_seconds"`
}

// Report sums up a simulation.
type Report struct {
	Start  time.Time     `json:"start"`
	Routes []RouteReport `json:"routes"`
	// Unmatched counts the messages whose subject none of the routes takes.
	Unmatched int `json:"unmatched"`
}

// RouteReport is one route's part of a Report.
type RouteReport struct {
	Name           string         `json:"name"`
	Published      int            `json:"published"`
	Delivered      int            `json:"delivered"`
	Dropped        int            `json:"dropped"`
	DroppedBy      map[string]int `json:"dropped_by"`
	DeadLettered   int            `json:"dead_lettered"`
	DeadLetteredBy map[string]int `json:"dead_lettered_by"`
	// Details has the first detail that was given for each reason.
	Details map[string]string `json:"details"`
	// Wait covers the delivered messages, from publication to the start of the call.
	Wait Percentiles `json:"wait_seconds"`
	// PeakBacklog is the most that waited or were in flight at once.
	PeakBacklog int `json:"peak_backlog"`
	// Drain runs from the last publication until no message is left.
	Drain    Seconds  `json:"drain_seconds"`
	Timeline Timeline `json:"timeline"`
}

// Percentiles are exact, by nearest rank.
type Percentiles struct {
	P50 Seconds `json:"p50"`
	P90 Seconds `json:"p90"`
	P99 Seconds `json:"p99"`
	Max Seconds `json:"max"`
}

// Timeline counts messages in equal steps from the Report's Start. Backlog has each step's peak.
type Timeline struct {
	Step      Seconds `json:"step_seconds"`
	Published []int   `json:"published"`
	Sent      []int   `json:"sent"`
	Backlog   []int   `json:"backlog"`
}

// mostSteps fits a Timeline and its labels in 80 columns.
const mostSteps = 61

// tally is a route's messages so far. Times count from the start. Every list but waits is in order.
type tally struct {
	published, sent, ended, waits []time.Duration
	failures                      []failure
}

// failure counts the messages that ended alike. There are few, so a search beats a map.
type failure struct {
	outcome, reason, detail string
	count                   int
}

func newTally(messages int) tally {
	times := func() []time.Duration { return make([]time.Duration, 0, messages) }
	return tally{published: times(), sent: times(), ended: times(), waits: times()}
}

func (t *tally) add(e shaper.Ending, at, wait, callTime time.Duration) {
	t.ended = append(t.ended, at)
	if e.Outcome == delivered {
		t.sent, t.waits = append(t.sent, at-callTime), append(t.waits, wait)
		return
	}
	i := slices.IndexFunc(t.failures, func(f failure) bool { return f.outcome == e.Outcome && f.reason == e.Reason })
	if i < 0 {
		i, t.failures = len(t.failures), append(t.failures, failure{e.Outcome, e.Reason, e.Detail, 0})
	}
	t.failures[i].count++
}

func (t *tally) report(name string) RouteReport {
	r := RouteReport{
		Name: name, Published: len(t.published), Delivered: len(t.sent),
		DroppedBy: map[string]int{}, DeadLetteredBy: map[string]int{}, Details: map[string]string{},
		Timeline: Timeline{Published: []int{}, Sent: []int{}, Backlog: []int{}},
	}
	for _, f := range slices.Backward(t.failures) {
		r.Details[f.reason] = f.detail
		if f.outcome == dropped {
			r.Dropped, r.DroppedBy[f.reason] = r.Dropped+f.count, f.count
		} else {
			r.DeadLettered, r.DeadLetteredBy[f.reason] = r.DeadLettered+f.count, f.count
		}
	}
	if len(t.waits) > 0 {
		slices.Sort(t.waits)
		rank := func(percent int) Seconds { return Seconds(t.waits[(len(t.waits)*percent+99)/100-1]) }
		r.Wait = Percentiles{rank(50), rank(90), rank(99), rank(100)}
	}
	if r.Published == 0 {
		return r
	}
	end := t.ended[len(t.ended)-1]
	step := chart.Step(end, mostSteps)
	steps := int(end/step) + 1
	r.Timeline = Timeline{Seconds(step), chart.Count(t.published, steps, step), chart.Count(t.sent, steps, step), t.backlog(steps, step)}
	r.PeakBacklog, r.Drain = slices.Max(r.Timeline.Backlog), Seconds(end-t.published[len(t.published)-1])
	return r
}

// backlog returns the peak of each step. A message that ends as it is published is never in it.
func (t *tally) backlog(steps int, step time.Duration) []int {
	peaks := make([]int, steps)
	var in, out int
	for i := range peaks {
		// It is highest at the start of the step, or at a publication.
		for at := time.Duration(i) * step; at < time.Duration(i+1)*step; at = t.published[in] {
			for in < len(t.published) && t.published[in] <= at {
				in++
			}
			for out < len(t.ended) && t.ended[out] <= at {
				out++
			}
			peaks[i] = max(peaks[i], in-out)
			if in == len(t.published) {
				break
			}
		}
	}
	return peaks
}
