package schedule

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/internal/timing"
	"github.com/shaper/shaper/message"
)

// itemTiming is what not_before, hours and collapse say about one message.
type itemTiming struct {
	// due is when the message joins its line, or zero if it does when it is published.
	due Instant
	// zone is nil unless the message names the zone of the route's hours.
	zone *time.Location

	// collapseKey includes the line's key. group is set while the message is in its line's care, and
	// endedAfter is the group's count of calls when the message ended.
	collapseKey string
	group       *group
	endedAfter  uint32
}

// timingRules is the templates that give an itemTiming. Each may be nil.
type timingRules struct {
	notBefore, timezone, collapseKey *template.Template
	// zone is the zone of every message, if that does not vary.
	zone *time.Location
	// lookedUpZone takes the place of timezone if lookup entries give the zone.
	lookedUpZone *template.Template
}

func parseTimingRules(shape Shape) (rules timingRules, err error) {
	parse := func(name, text string) *template.Template {
		if text == "" || err != nil {
			return nil
		}
		t, parseErr := template.Parse(text, template.Text)
		if parseErr != nil {
			err = fmt.Errorf("%s: %w", name, parseErr)
		}
		return t
	}
	rules.notBefore, rules.collapseKey = parse("not_before", shape.NotBefore), parse("collapse", shape.CollapseKey)
	rules.timezone = parse("timezone", cmp.Or(shape.Timezone, "UTC"))
	if err != nil {
		return rules, err
	}
	if rules.timezone.UsesLookup() {
		rules.lookedUpZone, rules.timezone = rules.timezone, nil
		if rules.lookedUpZone.UsesMessage() || shape.Bucket == "" {
			err = errors.New("timezone: {lookup.…} needs the route to have a lookup, and cannot stand beside a value from the message")
		}
	} else if name, constant := rules.timezone.Constant(); constant {
		rules.timezone = nil
		rules.zone, err = timing.Zone(name)
	}
	return rules, err
}

// vary reports whether messages need an itemTiming.
func (rules *timingRules) vary() bool {
	return rules.notBefore != nil || rules.timezone != nil || rules.collapseKey != nil
}

// of takes a message that has its Key.
func (rules *timingRules) of(m *message.Message) (t itemTiming, err error) {
	if rules.notBefore != nil {
		t.due, err = rules.dueOf(m)
		if err != nil {
			return itemTiming{}, fmt.Errorf("not_before: %w", err)
		}
	}
	if rules.timezone != nil {
		t.zone, err = rules.zoneOf(m)
		if err != nil {
			return itemTiming{}, fmt.Errorf("timezone: %w", err)
		}
	}
	if rules.collapseKey != nil {
		key, err := rules.collapseKey.Render(m)
		if err != nil {
			return itemTiming{}, fmt.Errorf("collapse: %w", err)
		}
		t.collapseKey = table.ShortKey(strconv.Itoa(len(m.Key)) + ":" + m.Key + key)
	}
	return t, nil
}

func (rules *timingRules) dueOf(m *message.Message) (Instant, error) {
	text, err := rules.notBefore.Render(m)
	if err != nil {
		return 0, err
	}
	due, relative, err := timing.Due(text, m.Published)
	// A replayed dead letter has had its delay.
	if err != nil || relative && m.Replay != nil || !due.After(m.Published) {
		return 0, err
	}
	return Instant(due.UnixNano()), nil
}

func (rules *timingRules) zoneOf(m *message.Message) (*time.Location, error) {
	name, err := rules.timezone.Render(m)
	if err != nil {
		return nil, err
	}
	return timing.Zone(name)
}

// due is when the message joins its line, or zero if it does when it is published.
func (it *Item) due() Instant {
	if it.timing == nil {
		return 0
	}
	return it.timing.due
}

// collapses reports whether the message has a collapse key.
func (it *Item) collapses() bool { return it.timing != nil && it.timing.collapseKey != "" }

func (it *Item) group() *group {
	if it.timing == nil {
		return nil
	}
	return it.timing.group
}

// notBefore returns the earliest time at which a message that is in its line may leave, limits and hours
// aside.
func (it *Item) notBefore() Instant {
	if g := it.group(); g != nil && it.Inherited == 0 {
		return max(it.retryAt(), g.dueAt(it.route))
	}
	return it.retryAt()
}

// hours keeps a route's messages back outside the hours in which they may be sent.
type hours struct {
	route *Route
	// openedAt is when the hours opened or will, if they are the same for every line and one has had to wait.
	openedAt Instant
}

// opensAt returns the first time, from now on, at which the route's hours let a message leave.
func (h *hours) opensAt(it *Item, now Instant) Instant {
	if h.route.policy.Hours.IsZero() {
		return now
	}
	zone := h.zoneFor(it, now)
	if zone == nil {
		return Never
	}
	return Instant(h.route.policy.Hours.NextOpen(time.Unix(0, int64(now)), zone).UnixNano())
}

// zoneFor returns the zone of a message's hours, or nil if that is in an entry which is not usable.
func (h *hours) zoneFor(it *Item, now Instant) *time.Location {
	switch rules := &h.route.classifier.timing; {
	case rules.lookedUpZone != nil:
		return h.route.entries.zoneOf(it, now)
	case rules.zone != nil:
		return rules.zone
	}
	return it.timing.zone
}

// await has the line wait if the hours are closed for its first message.
func (h *hours) await(l *line, now Instant) hold {
	r := h.route
	opens := h.opensAt(l.front.first, now)
	switch {
	case opens <= now:
		return holdNone
	case r.classifier.timing.zone != nil:
		h.openedAt = opens
		return r.waitAtGate(l, opens, holdHours)
	}
	l.openedAt = opens
	r.rest(l, opens, now)
	return holdHours
}

// lateSince returns since when the line's oldest message could have left, which may be in the future. It is
// Never if the line has no message.
func (l *line) lateSince() Instant {
	since := l.since()
	if l.waits.first != nil {
		since = min(since, l.waits.first.born)
	}
	return max(since, l.openedAt, l.route.hours.openedAt)
}
