package timing

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	day  = 24 * time.Hour
	week = 7 * day
)

// Hours is the parts of a week in which calls may start, by the wall clock. The zero Hours is always open.
type Hours struct{ spans []span }

// span starts at a time since Monday's midnight. It may reach into the next week.
type span struct{ start, length time.Duration }

var (
	dayNames  = []string{"monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"}
	spanForm  = regexp.MustCompile(`^([a-z, -]*?) *(\d\d?):(\d\d) *- *(\d\d?):(\d\d)$`)
	allDashes = strings.NewReplacer("–", "-", "—", "-")
)

// ParseHours reads spans such as "mon-fri 08:00-21:00", "sat,sun 22:00-06:00" and "09:00-17:00". A span
// that passes midnight belongs to the day on which it starts.
func ParseHours(texts []string) (Hours, error) {
	var h Hours
	for _, text := range texts {
		if err := h.add(text); err != nil {
			return Hours{}, fmt.Errorf("%.60q %w", text, err)
		}
	}
	return h, nil
}

func (h *Hours) add(text string) error {
	parts := spanForm.FindStringSubmatch(allDashes.Replace(strings.ToLower(strings.Join(strings.Fields(text), " "))))
	if parts == nil {
		return errors.New(`is not like "mon-fri 08:00-21:00", or "08:00-21:00" for every day`)
	}
	from, fromOK := clockTime(parts[2], parts[3])
	to, toOK := clockTime(parts[4], parts[5])
	switch {
	case !fromOK || !toOK || from == day:
		return errors.New("has a time that no 24-hour clock shows")
	case from == to:
		return errors.New(`ends when it starts: write "00:00-24:00" for a whole day`)
	case to < from:
		to += day
	}
	days, err := parseDays(parts[1])
	for _, d := range days {
		h.spans = append(h.spans, span{time.Duration(d)*day + from, to - from})
	}
	return err
}

// clockTime takes digits, and allows 24:00.
func clockTime(hours, minutes string) (time.Duration, bool) {
	h, _ := strconv.Atoi(hours)
	m, _ := strconv.Atoi(minutes)
	t := time.Duration(h)*time.Hour + time.Duration(m)*time.Minute
	return t, m < 60 && t <= day
}

// parseDays returns days as their distance from Monday. A range may pass Sunday, as "fri-mon" does.
func parseDays(text string) (days []int, err error) {
	text = strings.ReplaceAll(cmp.Or(text, "mon-sun"), " ", "")
	for part := range strings.SplitSeq(text, ",") {
		firstName, lastName, isRange := strings.Cut(part, "-")
		if !isRange {
			lastName = firstName
		}
		first, last := dayOf(firstName), dayOf(lastName)
		if first < 0 || last < 0 {
			return nil, fmt.Errorf("has %q, which is neither a day, such as mon, nor a range, such as mon-fri", part)
		}
		for d := first; d != last; d = (d + 1) % 7 {
			days = append(days, d)
		}
		days = append(days, last)
	}
	return days, nil
}

func dayOf(name string) int {
	return slices.IndexFunc(dayNames, func(full string) bool { return len(name) >= 3 && strings.HasPrefix(full, name) })
}

// IsZero reports whether the hours are always open because none were given.
func (h Hours) IsZero() bool { return len(h.spans) == 0 }

// NextOpen returns the first time, from t on, at which the wall clock of zone is within the hours. A
// span that daylight saving skips is missed, and one that it repeats is open twice.
func (h Hours) NextOpen(t time.Time, zone *time.Location) time.Time {
	for t = t.In(zone); !h.IsZero(); {
		opens := t.Add(h.closedFor(t))
		_, offsetChanges := t.ZoneBounds()
		if !offsetChanges.IsZero() && !offsetChanges.After(t) {
			offsetChanges = offsetChanges.Add(day) // ZoneBounds ends a leap year a day early.
		}
		if offsetChanges.IsZero() || opens.Before(offsetChanges) {
			return opens
		}
		t = offsetChanges
	}
	return t
}

// Stretch returns when work that starts at from ends, if it needs the given time within the hours. It
// reports false if that takes over 400 openings. A change of clocks while the hours are open is ignored.
func (h Hours) Stretch(from time.Time, work time.Duration, zone *time.Location) (end time.Time, ok bool) {
	if h.IsZero() {
		return from.Add(work), true
	}
	for range 400 {
		from = h.NextOpen(from, zone)
		var open time.Duration
		for _, s := range h.spans {
			open = max(open, s.length-s.sinceStart(from))
		}
		if work <= open {
			return from.Add(work), true
		}
		from, work = from.Add(open), work-open
	}
	return from, false
}

// closedFor returns how long the hours stay closed if the wall clock runs on evenly from t.
func (h Hours) closedFor(t time.Time) time.Duration {
	closed := week
	for _, s := range h.spans {
		sinceStart := s.sinceStart(t)
		if sinceStart < s.length {
			return 0
		}
		closed = min(closed, week-sinceStart)
	}
	return closed
}

// sinceStart returns how long ago the span last started, by the wall clock of t.
func (s span) sinceStart(t time.Time) time.Duration {
	const epochWeekday = 3 * day // 1970 began on a Thursday.
	_, offset := t.Zone()
	inWeek := (time.Duration(t.UnixNano())%week + time.Duration(offset)*time.Second + epochWeekday + week) % week
	return (inWeek - s.start + week) % week
}

// zones has the zones that have been loaded. Only known names get in, so it stays small.
var zones sync.Map

// Zone returns the time zone with a name such as "Europe/Paris".
func Zone(name string) (*time.Location, error) {
	if zone, ok := zones.Load(name); ok {
		return zone.(*time.Location), nil
	}
	zone, err := time.LoadLocation(strings.TrimSpace(name))
	// "Local" differs between workers, and a path has endless spellings.
	if err != nil || zone == time.Local || strings.TrimSpace(name) == "" || path.Clean(name) != name {
		return nil, fmt.Errorf(`%.40q is not a time zone, such as "Europe/Paris" or "UTC"`, name)
	}
	if name == zone.String() {
		zones.Store(strings.Clone(name), zone)
	}
	return zone, nil
}
