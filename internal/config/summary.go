package config

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shaper/shaper/internal/subject"
	"github.com/shaper/shaper/internal/term"
)

// Summary says what a route does, in plain words. Files that mean the same get the same words. A
// value that was skipped appears as its ${NAME}.
type Summary struct {
	Name   string         `json:"name"`
	ID     string         `json:"id"`
	Source string         `json:"source"`
	Limits []LimitSummary `json:"limits"`
	Lines  string         `json:"lines"`
	Lookup string         `json:"lookup,omitempty"`
	Sink   string         `json:"sink"`
	Retry  string         `json:"retry"`
}

// LimitSummary describes one limit. Allows is a sentence, and so is each of Overrides.
type LimitSummary struct {
	Name      string   `json:"name,omitempty"`
	Shared    bool     `json:"shared,omitempty"`
	Algorithm string   `json:"algorithm"`
	Rate      string   `json:"rate"`
	Key       string   `json:"key,omitempty"`
	Overflow  string   `json:"overflow"`
	Allows    string   `json:"allows"`
	Overrides []string `json:"overrides,omitempty"`
}

func summarise(doc *document) []Summary {
	summaries := []Summary{}
	shared := map[*limitTable]LimitSummary{}
	for _, l := range doc.SharedLimits.items {
		shared[l] = l.summary(true)
	}
	for _, t := range doc.Routes.items {
		s := Summary{
			Name: t.Name.String(), ID: cmp.Or(t.ID.String(), t.Name.String()), Limits: []LimitSummary{},
			Source: t.Source.summary(), Lines: t.linesSummary(), Lookup: t.Lookup.summary(), Sink: t.Sink.summary(), Retry: t.Retry.summary(),
		}
		for _, l := range t.Limits.items {
			s.Limits = append(s.Limits, l.summary(false))
		}
		for _, l := range t.shared {
			described := shared[l]
			s.Limits = append(s.Limits, described)
			if len(described.Overrides) > 1 { // A long list is given once.
				described.Overrides = []string{"the overrides shown for route " + s.Name + " apply"}
				shared[l] = described
			}
		}
		if t.takesCallers() {
			t.describeCallers(&s)
		}
		summaries = append(summaries, s)
	}
	return summaries
}

// orUnknown returns a value's usual spelling, or the text with its ${…} if it is unknown or looked up.
func (t *text) orUnknown(usual string) string {
	if t.state == unknown || t.lookedUp {
		return t.shown
	}
	return usual
}

func (t *text) String() string        { return t.orUnknown(t.v) }
func (w *wholeNumber) String() string { return w.orUnknown(strconv.FormatInt(w.n, 10)) }
func (t *duration) String() string    { return t.orUnknown(term.Duration(t.d)) }
func (r *rate) String() string        { return r.orUnknown(r.r.String()) }
func (s *size) String() string        { return s.orUnknown(formatSize(s.bytes)) }

// inWords gives "600 a minute" for 600/m.
func (r *rate) inWords() string {
	count, period, _ := strings.Cut(r.r.String(), "/")
	units := map[string]string{"s": "a second", "m": "a minute", "h": "an hour", "day": "a day", "week": "a week", "month": "a month"}
	return r.orUnknown(count + " " + cmp.Or(units[period], "every "+period))
}

func (t *sourceTable) summary() string {
	var written []string
	for _, s := range t.Subjects.items {
		written = append(written, s.String())
	}
	subjects := cmp.Or(strings.Join(subject.Reduce(written), ", "), "all subjects")
	if t.Type.v == "core" {
		return fmt.Sprintf("%s, over core NATS; up to %s waits, in memory only", subjects, &t.MaxBytes)
	}
	return subjects + ", from " + cmp.Or(when(t.Stream.written(), "stream %s", &t.Stream), t.Type.orUnknown("JetStream")) +
		when(t.Consumer.written(), ", through consumer %s", &t.Consumer) +
		when(t.Deliver.v == "new", "; a new route skips what is already there")
}

func (t *limitTable) summary(shared bool) LimitSummary {
	s := LimitSummary{
		Name: t.Name.String(), Shared: shared, Algorithm: t.Algorithm.String(),
		Rate: t.Rate.String(), Key: t.Key.String(), Overflow: t.Overflow.String(),
	}
	s.Allows = t.Rate.inWords() + when(t.Key.written(), " for each %s", s.Key) + when(shared, ", shared between routes")
	switch t.Algorithm.v {
	case "leaky_bucket":
		s.Allows += ", evenly spaced" + when(t.Capacity.written(), ", with room for %s", &t.Capacity)
	case "token_bucket":
		s.Allows += fmt.Sprintf(", and up to %s at once", &t.Burst)
	case "fixed_window":
		zone := cmp.Or(when(!strings.EqualFold(t.Timezone.v, "UTC"), "%s", &t.Timezone), "UTC")
		s.Allows += ", in windows that " + cmp.Or(when(t.Align.v == "first_message", "start with a message"), "follow the clock in "+zone)
	case "sliding_window":
		s.Allows += ", in any such stretch of time"
	}
	s.Allows += when(t.Warmup.d > 0 || t.Warmup.state == unknown, ", after warming up for %s", &t.Warmup) +
		when(t.Margin.d > 0 || t.Margin.state == unknown, ", with a margin of %s", &t.Margin) +
		when(t.Cost.written(), "; a message costs %s", &t.Cost) +
		when(t.ActualCost.written(), ", corrected to %s", &t.ActualCost) +
		"; the excess " + describePolicy(&t.Overflow)
	for _, o := range t.Overrides.items {
		s.Overrides = append(s.Overrides, fmt.Sprintf("%q gets %s", &o.Key, cmp.Or(when(o.Rate.written(), "%s", o.Rate.inWords()), t.Rate.inWords()))+
			when(o.Burst.written(), ", and up to %s at once", &o.Burst)+
			when(o.Capacity.written(), ", with room for %s", &o.Capacity))
	}
	slices.Sort(s.Overrides)
	return s
}

// describePolicy puts the word of overflow or expired into a sentence.
func describePolicy(w *enum) string {
	return cmp.Or(map[string]string{"wait": "waits", "drop": "is dropped", "dead_letter": "is dead-lettered"}[w.v], "follows "+w.shown)
}

func (t *routeTable) linesSummary() string {
	keys := []string{t.Key.String()}
	if !t.Key.written() && !t.Ordered.on {
		for _, l := range t.limits() {
			keys = append(keys, l.Key.String())
		}
		if key := &t.Lookup.Key; key.usable() && key.parsed.UsesMessage() && !key.parsed.UsesKey() {
			keys = append(keys, key.String())
		}
	}
	keys = distinct(keys)
	return cmp.Or(when(len(keys) > 0, "one for each %s, taking turns", strings.Join(keys, " and ")), "all messages wait in one") +
		when(t.Ordered.on, "; one message of a line is in flight at a time") +
		when(t.Priority.written() && t.Priority.v != "0", "; priority %s", &t.Priority) +
		t.timingSummary() +
		when(t.MaxWait.written(), "; a message older than %s %s", &t.MaxWait, describePolicy(&t.Expired))
}

func (t *sinkTable) summary() string {
	switch t.Type.v {
	case "nats":
		return fmt.Sprintf("a core publish to %s", &t.Subject)
	case "jetstream":
		return fmt.Sprintf("a publish to %s, which a stream must ack", &t.Subject)
	case "file":
		return "JSON Lines to " + cmp.Or(when(t.Path.v != "-", "%s", t.Path.shown), "stdout")
	case "http":
		atOnce := cmp.Or(when(t.Concurrency.written(), "up to %s at once", &t.Concurrency), "as many at once as needed")
		return fmt.Sprintf("%s to %s, %s, each within %s", &t.Method, origin(&t.URL.text), atOnce, &t.Timeout) +
			when(len(t.Form.items) > 0, "; the body is a form") +
			when(t.Body.written() && t.Body.shown == "", "; there is no body") +
			when(t.Body.shown != "", "; the body is a template") +
			when(t.JSONDefaults.written(), "; fields are added to the body") +
			when(t.JSON.written(), "; the body is new JSON") +
			when(t.Batch.written(), "; a call carries up to %s messages, gathered for at most %s", &t.Batch.Size, &t.Batch.Wait) +
			when(t.Sign.written(), "; calls are signed with %s", &t.Sign.Scheme) +
			when(len(t.Rules.items) > 0, "; answers go through %s", term.Plural(len(t.Rules.items), "rule")) +
			when(t.Results.written(), "; results go to %s", &t.Results)
	}
	return t.Type.String()
}

var fileReference = regexp.MustCompile(`\$\{file:[^}]*\}`)

// origin returns a URL's scheme and host. The rest can be a secret even where the file spells it out.
func origin(url *text) string {
	shown := fileReference.ReplaceAllLiteralString(url.shown, "${file}") // a path has slashes
	scheme, rest, ok := strings.Cut(shown, "://")
	if !ok {
		scheme, rest = "", shown
	}
	if end := strings.IndexAny(rest, "/?#"); end >= 0 {
		rest = rest[:end]
	}
	return when(ok, "%s://", strings.ToLower(scheme)) + rest[strings.LastIndexByte(rest, '@')+1:]
}

func (t *retryTable) summary() string {
	if t.Attempts.n == 1 {
		return "none: a failed call is dead-lettered"
	}
	return fmt.Sprintf("%s attempts in all, %s apart at first and %s at most", &t.Attempts, &t.Backoff, &t.MaxBackoff)
}
