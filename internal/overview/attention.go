package overview

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/stats"
)

// Concern is something that an operator should look at.
type Concern struct {
	// Urgent says that messages are being lost, or that a whole route or worker has stopped by itself.
	Urgent bool `json:"urgent"`
	// Route is the ID of the route that the concern is about, if it is about one.
	Route string `json:"route,omitempty"`
	// DeadLetters is the route name that dead letters are stored under, if the concern is about those.
	DeadLetters string `json:"dead_letters,omitempty"`
	// Text may quote a key, or what a receiver answered.
	Text string `json:"text"`
	// Command is the next step, if there is one. It holds nothing that a shell would need quoted.
	Command string `json:"command,omitempty"`
}

const (
	// briefWait is how long everyday retries and full slots may delay a message, and need no attention.
	briefWait = 5 * time.Second
	// longWait is the wait after which a route that is only pacing needs attention, as in deploy/alerts.yml.
	longWait = 15 * time.Minute
)

// concerns returns what needs attention, with the urgent first.
func (o *Overview) concerns() []Concern {
	all := []Concern{}
	for _, problem := range o.Problems {
		all = append(all, Concern{Urgent: true, Text: problem})
	}
	for _, w := range o.Workers {
		if w.Problem != "" {
			all = append(all, Concern{Urgent: true, Text: "worker " + w.Name + ": " + w.Problem})
		}
		if w.ConfigRefused {
			all = append(all, Concern{Text: "worker " + w.Name + " refused its file, and runs the last good one", Command: "shaper check"})
		}
	}
	for _, r := range o.Routes {
		all = append(all, r.concerns()...)
	}
	for _, name := range slices.Sorted(maps.Keys(o.DeadLetters)) {
		all = append(all, Concern{
			DeadLetters: name, Text: "it has " + term.Plural(o.DeadLetters[name], "dead letter"), Command: "shaper dlq list --route=" + name,
		})
	}
	rank := map[bool]int{true: 0, false: 1}
	slices.SortStableFunc(all, func(a, b Concern) int { return cmp.Compare(rank[a.Urgent], rank[b.Urgent]) })
	return all
}

// concerns returns the worst thing that holds the route back, and any loss of its messages.
func (r *Route) concerns() (all []Concern) {
	add := func(urgent bool, verb, text string) {
		separator := " "
		if strings.HasPrefix(r.Name, "-") {
			separator = " -- "
		}
		all = append(all, Concern{Urgent: urgent, Route: r.ID, Text: text, Command: "shaper " + verb + separator + r.Name})
	}
	waited := time.Duration(r.OldestUnheldWaitSeconds * float64(time.Second))
	lasting := r.OldestWaitSeconds > briefWait.Seconds()
	switch {
	case r.State == stats.StateOutage, r.State == stats.StateBlocked, r.State == StateStopped, r.State == StateUnknown:
		add(true, "status", r.HeldBy)
	case r.State == stats.StatePaused:
		add(false, "resume", r.HeldBy)
	case r.State == stats.StateThrottled:
		add(false, "status", r.HeldBy)
	case r.TroubledKeys > 0 && len(r.BusiestKeys) > 0 && (lasting || r.BusiestKeys[0].Trouble != "failing"):
		first := r.BusiestKeys[0]
		text := Key([]byte(first.Key)) + ": " + cmp.Or(first.HeldBy, first.Trouble)
		if r.TroubledKeys > 1 {
			text = fmt.Sprintf("%s are in trouble, such as %s", term.Plural(r.TroubledKeys, "key"), text)
		}
		add(false, "status", text)
	case r.HungCalls > 0:
		add(false, "status", r.Hung())
	case lasting && (r.State == stats.StateSaturated || r.State == stats.StateRetrying || r.State == stats.StateKeysHeld):
		add(false, "status", r.HeldBy)
	case waited > longWait:
		add(false, "status", "a message has waited for "+term.Duration(waited))
	}
	if lost := r.Totals.Lost; lost > 0 {
		add(true, "status", "its source has lost "+term.Plural(lost, "waiting message")+" since the workers started")
	}
	return all
}

// Hung says how many of the route's calls have hung. It is empty if none has.
func (r *Route) Hung() string {
	if r.HungCalls == 0 {
		return ""
	}
	longest := time.Duration(r.LongestCallSeconds * float64(time.Second))
	return "no answer yet to " + term.Plural(r.HungCalls, "call") + ", of which the oldest started " + term.Duration(longest) + " ago"
}
