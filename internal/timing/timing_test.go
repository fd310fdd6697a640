package timing

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"
)

var published = time.Date(2030, 1, 31, 8, 0, 0, 0, time.UTC)

func TestDue(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"2030-01-31T09:00:00Z": time.Hour, "2030-01-31t09:00:00z": time.Hour, "2030-01-31T11:00:00+02:00": time.Hour,
		"2030-01-31T09:00:00.25Z": time.Hour + 250*time.Millisecond, "2030-01-31T09:00Z": time.Hour,
		"2030-01-31 11:00:00+02": time.Hour, "2030-01-31 11:00:00 +0200": time.Hour, "2030-01-31 09:00:00 UTC": time.Hour,
		"Thu, 31 Jan 2030 09:00:00 GMT": time.Hour, "1896080400": time.Hour, "1896080400.5": time.Hour + 500*time.Millisecond,
		"1896080400001": time.Hour + time.Millisecond, "1.8960804e9": time.Hour,
		" 90s\n": 90 * time.Second, "1h30m": 90 * time.Minute, "400d": Furthest,
		"0s": 0, "0": 0, "-5s": 0, "2020-01-01T00:00:00Z": 0,
	} {
		if due, _, err := Due(text, published); err != nil || due.Sub(published) != want {
			t.Errorf("%q: due after %v (%v), want %v", text, due.Sub(published), err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a time", "soon": "not a time", "2030-01-31T09:00:00": "with a zone", "2030-01-31": "with a zone", "NaN": "not a time",
		"Thu, 31 Jan 2030 09:00:00 CET": "with a zone", "30": `as in "30s"`, "401d": "400 days", "1896080400000000": "400 days",
		"1e300": "400 days", "9999-01-01T00:00:00Z": "400 days",
	} {
		if _, _, err := Due(text, published); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzDue(f *testing.F) {
	for _, text := range []string{"2030-01-31T09:00:00Z", "1896080400.5", "1h30m", "2 days"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if due, _, err := Due(text, published); err == nil && (due.Before(published) || due.After(published.Add(Furthest))) {
			t.Errorf("%q is due at %v", text, due)
		}
	})
}

func TestHoursAsPeopleWriteThem(t *testing.T) {
	thursday := published
	for text, want := range map[string]time.Duration{
		"08:00-09:00": 0, "7:00-8:00": 23 * time.Hour, "Mon-Fri 9:00 – 17:00": time.Hour, "sat, sun 00:00-24:00": 40 * time.Hour,
		"wednesday 22:00-08:01": 0, "fri-mon 08:00-09:00": day, "tues,thurs\t20:00-00:00": 12 * time.Hour,
	} {
		h, err := ParseHours([]string{text})
		if got := h.NextOpen(thursday, time.UTC).Sub(thursday); err != nil || got != want {
			t.Errorf("%q: opens after %v (%v), want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not like", "9-17": "not like", "mon-fri": "not like", "9:00am-5:00pm": "not like", "08:00-25:00": "24-hour",
		"24:00-01:00": "24-hour", "08:60-10:00": "24-hour", "08:00-08:00": "whole day", "weekdays 08:00-09:00": "neither a day",
		"mon wed 08:00-09:00": "neither a day",
	} {
		if _, err := ParseHours([]string{text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzHours(f *testing.F) {
	f.Add("mon-fri 08:00-21:00")
	f.Fuzz(func(t *testing.T, text string) {
		if h, err := ParseHours([]string{text}); err == nil && h.NextOpen(published, time.UTC).Sub(published) >= week {
			t.Errorf("%q never opens", text)
		}
	})
}

// The independent calculation reads the wall clock minute by minute.
func TestHoursFollowTheWallClockThroughDaylightSaving(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for _, name := range []string{"Europe/Paris", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "Asia/Kolkata"} {
		zone, err := Zone(name)
		if err != nil {
			t.Fatal(err)
		}
		for range 150 {
			_, change := published.AddDate(0, 6*random.IntN(2), 0).In(zone).ZoneBounds()
			if change.IsZero() {
				change = published
			}
			start := change.Add(time.Duration(random.IntN(2*1440)-1440) * time.Minute)
			weekday := (change.Weekday() + 6 + time.Weekday(random.IntN(2))) % 7
			from := (23*60 + 15*random.IntN(20)) % 1440
			length := 15 + 15*random.IntN(8)
			to := (from + length) % 1440
			text := fmt.Sprintf("%s %d:%02d-%d:%02d", weekday, from/60, from%60, to/60, to%60)
			open := func(at time.Time) bool {
				at = at.In(zone)
				minute := at.Hour()*60 + at.Minute()
				return at.Weekday() == weekday && minute >= from && minute < from+length ||
					at.Weekday() == (weekday+1)%7 && minute+1440 < from+length
			}
			want := start
			for !open(want) {
				want = want.Add(time.Minute)
			}
			h, err := ParseHours([]string{text})
			if got := h.NextOpen(start, zone); err != nil || !got.Equal(want) {
				t.Fatalf("%s, %q, from %v: opens at %v (%v), want %v", name, text, start, got, err, want)
			}
		}
	}
}

func TestZoneRefusesWhatIsNoZone(t *testing.T) {
	for _, name := range []string{"", "Local", "Mars/Olympus", "../etc/passwd", "Europe//Paris"} {
		if _, err := Zone(name); err == nil {
			t.Errorf("%q was taken for a zone", name)
		}
	}
}

func TestHoursOpenOnTheLastDayOfALeapYear(t *testing.T) {
	hours, err := ParseHours([]string{"09:00-17:00"})
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"Europe/Paris", "Australia/Sydney"} {
		zone, err := Zone(name)
		if err != nil {
			t.Fatal(err)
		}
		for _, year := range []int{2028, 2040} {
			for day := 30; day <= 32; day++ {
				opens := time.Date(year, 12, day, 9, 0, 0, 0, zone)
				for from, want := range map[time.Time]time.Time{opens.Add(-15 * time.Hour): opens, opens.Add(time.Hour): opens.Add(time.Hour)} {
					if got := hours.NextOpen(from, zone); !got.Equal(want) {
						t.Errorf("from %v: got %v, want %v", from, got, want)
					}
				}
			}
		}
	}
}
