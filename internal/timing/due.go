// Package timing reads the two ways in which users say when a message may leave: a time that comes with
// the message ([Due]), and opening hours ([Hours]). It has no clock. It never guesses a time zone, and
// hours follow the wall clock through changes of daylight saving.
package timing

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/shaper/shaper/algorithms"
)

// Furthest is how long after its publication a message can be due.
const Furthest = 400 * 24 * time.Hour

// layouts are the spellings of a time with a zone. A fraction of a second may follow the seconds.
var layouts = []string{
	time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07",
	"2006-01-02T15:04:05TZ07:00", "2006-01-02T15:04:05TZ0700", "2006-01-02T15:04:05TUTC",
}

// Due returns the time that text names: a time with a zone, a Unix time in seconds or milliseconds, or a
// duration after published. relative reports the last. A time that has passed gives published.
func Due(text string, published time.Time) (due time.Time, relative bool, err error) {
	due, relative, err = parseDue(strings.TrimSpace(text), published)
	switch {
	case err != nil:
		return time.Time{}, false, err
	case due.Sub(published) > Furthest:
		return time.Time{}, false, fmt.Errorf("%.40q is over 400 days ahead", text)
	case due.Before(published):
		return published, relative, nil
	}
	return due, relative, nil
}

func parseDue(text string, published time.Time) (due time.Time, relative bool, err error) {
	if text == "" || text[len(text)-1] <= '9' && !strings.Contains(text, ":") {
		if number, err := strconv.ParseFloat(text, 64); err == nil {
			due, err = unixTime(number, text)
			return due, false, err
		}
	}
	if !strings.Contains(text, ":") {
		// The standard library's spellings are the usual ones, and it is far quicker.
		d, err := time.ParseDuration(text)
		if err != nil {
			d, err = algorithms.ParseDuration(text)
		}
		if err == nil {
			return published.Add(d), true, nil
		}
	}
	for _, layout := range layouts {
		if due, err := time.Parse(layout, strings.ToUpper(strings.ReplaceAll(text, " ", "T"))); err == nil {
			return due, false, nil
		}
	}
	for _, layout := range []string{"Mon, 02 Jan 2006 15:04:05 GMT", time.RFC1123Z} {
		if due, err := time.Parse(layout, text); err == nil {
			return due, false, nil
		}
	}
	return due, false, fmt.Errorf(`%.40q is not a time with a zone, such as "2030-01-31T09:00:00Z", a Unix time, or a duration, such as "15m"`, text)
}

// unixTime tells seconds from milliseconds by their size, which is certain for the years 2001 to 5000.
func unixTime(number float64, text string) (time.Time, error) {
	switch {
	case number == 0:
		return time.Time{}, nil
	case number < 1e9:
		return time.Time{}, fmt.Errorf(`%.40q is too small for a Unix time: a duration needs a unit, as in "%.40ss"`, text, text)
	case number < 1e11:
		return time.UnixMicro(int64(number * 1e6)), nil
	}
	return time.UnixMilli(int64(min(number, 1e15))), nil
}
