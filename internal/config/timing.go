package config

import (
	"cmp"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/shaper"
)

// timing checks a route's not_before, hours, timezone and collapse, and puts them in route.
func (b *builder) timing(t *routeTable, route *shaper.Route) {
	c := &t.Collapse
	route.NotBefore, route.Hours, route.Timezone = t.NotBefore.v, values(t.Hours), t.Timezone.v
	route.Collapse = shaper.Collapse{Key: c.Key.v, Wait: c.Wait.d, Longest: c.Longest.d}

	if t.NotBefore.constant() {
		if _, _, err := timing.Due(t.NotBefore.v, time.Now()); err != nil {
			b.report.fail(&t.NotBefore, "%v", err)
		}
	}
	for _, span := range t.Hours.items {
		if _, err := timing.ParseHours([]string{span.v}); span.usable() && err != nil {
			b.report.fail(span, "%v", err)
		}
	}
	switch _, err := timing.Zone(t.Timezone.v); {
	case t.Hours.state == given && len(t.Hours.items) == 0:
		b.report.fail(&t.Hours, `is empty: give a span, such as "mon-fri 08:00-21:00", or remove it to send at any time`)
	case t.Timezone.written() && !t.Hours.written():
		b.report.fail(&t.Timezone, "is the zone of hours, which this route does not have; a limit has a timezone of its own")
	case t.Timezone.constant() && err != nil:
		b.report.fail(&t.Timezone, "%v", err)
	}

	switch {
	case c.Longest.written() && c.Wait.usable() && c.Wait.d == 0:
		b.report.warn(&c.Longest, "has no effect without wait")
	case c.Longest.usable() && c.Wait.usable() && c.Longest.d < c.Wait.d:
		b.report.fail(&c.Longest, "%s is shorter than wait, %s", &c.Longest, &c.Wait)
	case c.written() && t.MaxWait.usable() && t.MaxWait.d <= c.Wait.d:
		b.report.warn(&t.MaxWait, "every message expires while collapse waits %s for its key to be quiet: make this longer", &c.Wait)
	}
	if c.Key.constant() {
		b.report.warn(&c.Key, "%q is the same for every message, so only the newest of each line is sent: a template such as {json.id} tells them apart", c.Key.shown)
	}
}

// timingSummary describes them for check. It is empty if the route has none.
func (t *routeTable) timingSummary() string {
	c := &t.Collapse
	return when(t.NotBefore.written(), "; a message joins its line at %s", &t.NotBefore) +
		when(t.Hours.written(), "; calls start %s in %s", strings.Join(values(t.Hours), " and "), cmp.Or(t.Timezone.shown, "UTC")) +
		when(c.written(), "; only the newest for each %s is sent", &c.Key) +
		when(c.Wait.d > 0, ", once that has been quiet for %s", &c.Wait)
}
