package httpsink

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/shaper"
)

// maxWait caps every hint.
const maxWait = 24 * time.Hour

// readWait returns how long a failure asks for, or 0, and whether it asked at all, even unreadably.
func readWait(r *reply, q quotas) (wait time.Duration, asked bool) {
	body := r.json()
	if wait := waitInMilliseconds(r, body); wait > 0 {
		return wait, true
	}
	for _, d := range waitDialects {
		wait, present := d.read(r, body)
		asked = asked || present
		if wait > 0 && (!d.fallback || q.wait == 0) {
			return wait, true
		}
	}
	return q.wait, asked
}

// waitInMilliseconds returns a wait that is given in milliseconds where seconds belong, as Discord's
// older APIs do, or 0. It shows by agreeing with X-RateLimit-Reset-After, which is in seconds and may
// be rounded up.
func waitInMilliseconds(r *reply, body gjson.Result) time.Duration {
	inBody := body.Get("retry_after")
	given, _ := parseNumber(cmp.Or(first(r.header["Retry-After"]), inBody.Raw))
	reset, _ := parseNumber(first(r.header["X-Ratelimit-Reset-After"]))
	// A fraction means seconds, and with quota left the reset is not that of the limit that refused.
	if strings.Contains(inBody.Raw, ".") || parseCount(first(r.header["X-Ratelimit-Remaining"])) > 0 {
		return 0
	}
	if reset > 0 && given >= 100*reset && math.Abs(given/1000-reset) < min(reset, 1) {
		return max(toWait(given, time.Millisecond), toWait(reset, time.Second))
	}
	return 0
}

func (d waitDialect) read(r *reply, body gjson.Result) (wait time.Duration, present bool) {
	switch {
	case d.header != "":
		for _, value := range r.header[d.header] {
			wait, present = max(wait, parseWait(value, d.unit, r.header)), true
		}
	case d.needed != "":
		if rate := body.Get(d.perSecond).Num; rate > 0 {
			wait = toWait((body.Get(d.needed).Num-body.Get(d.available).Num)/rate, time.Second)
		}
	case d.text == "":
		d.json.any(body, func(value gjson.Result) bool {
			wait = parseWait(value.String(), d.unit, r.header)
			return wait > 0
		})
	case d.json == nil && bytes.Contains(r.body, []byte(d.text)),
		d.json != nil && d.json.any(body, func(value gjson.Result) bool { return value.Str == d.text }):
		wait = d.unit
	}
	return wait, present
}

// isGlobal reports whether a throttling answer says that it covers all of the account's calls.
func isGlobal(r *reply) bool {
	return strings.EqualFold(r.header.Get(globalHeader), "true") ||
		strings.EqualFold(r.header.Get("X-Ratelimit-Scope"), "global") || r.json().Get("global").Type == gjson.True
}

// quotas is what all the quotas of an answer come to.
type quotas struct {
	tightest shaper.Quota
	// usedUp says that some quota has nothing left.
	usedUp bool
	// wait is the longest reset among the quotas that are not known to have anything left.
	wait time.Duration
}

func readQuotas(header http.Header) (q quotas) {
	for name := range header {
		if strings.Contains(name, quotaMark) {
			for i := range quotaDialects {
				quotaDialects[i].read(header, &q)
			}
			break
		}
	}
	return q
}

func refilling(pattern string, tokens bool) quotaDialect {
	name := func(part string) string { return fmt.Sprintf(pattern, part) }
	return quotaDialect{remaining: name("Remaining"), resets: []string{name("Reset")}, limit: name("Limit"), refills: true, tokens: tokens}
}

func (d *quotaDialect) read(header http.Header, q *quotas) {
	from := func(get func(name string) string) {
		var reset time.Duration
		for i := 0; i < len(d.resets) && reset == 0; i++ {
			reset = parseReset(get(d.resets[i]), header)
		}
		q.add(d, parseCount(get(d.remaining)), parseCount(get(d.limit)), reset)
	}
	switch {
	case d.usedOfLimit != "":
		usedText, limitText, _ := strings.Cut(first(header[d.usedOfLimit]), "/")
		if used, limit := parseCount(usedText), parseCount(limitText); used >= 0 && limit > 0 {
			q.add(d, max(limit-used, 0), limit, toWait(float64(min(used, limit))/float64(limit), d.drainsIn))
		}
	case d.within == "":
		from(func(name string) string { return first(header[name]) })
	case d.list:
		for item := range strings.SplitSeq(strings.Join(header[d.within], ","), ",") {
			from(func(name string) string { return parameter(item, name) })
		}
	default:
		all := strings.Join(header[d.within], ",")
		from(func(name string) string { return parameter(all, name) })
	}
}

// A quota of tokens counts as used up below the share lowTokens of its limit. Calls then wait until
// the share enoughTokens is back.
const lowTokens, enoughTokens = 0.01, 0.02

// add takes in one quota. A count is negative, and reset 0, where the answer does not give it.
func (q *quotas) add(d *quotaDialect, remaining, limit int64, reset time.Duration) {
	q.usedUp = q.usedUp || remaining == 0
	if reset == 0 || d.tokens && remaining > 0 && float64(remaining) >= lowTokens*float64(limit) {
		return
	}
	if remaining < 0 {
		q.wait = max(q.wait, reset)
		return
	}
	quota := shaper.Quota{Remaining: remaining, Reset: reset, Then: max(limit, 0)}
	if d.tokens {
		quota.Remaining, quota.Then = 0, 0
	}
	if d.refills && limit > remaining {
		needed := 1.0
		if d.tokens {
			needed = enoughTokens*float64(limit) - float64(remaining)
		}
		quota.Reset, quota.Then = toWait(needed/float64(limit-remaining), reset), quota.Remaining+1
	}
	if quota.Remaining == 0 {
		q.wait = max(q.wait, quota.Reset)
	}
	t := q.tightest
	if t.Reset == 0 || quota.Remaining < t.Remaining || quota.Remaining == t.Remaining && quota.Reset > t.Reset {
		q.tightest = quota
	}
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

// parameter returns the value of name in text such as `"default";r=50;t=30`.
func parameter(text, name string) string {
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ';' }) {
		if key, value, _ := strings.Cut(field, "="); name != "" && strings.EqualFold(strings.TrimSpace(key), name) {
			return value
		}
	}
	return ""
}

// parseCount reads 98, 98.0 or the start of "100, 100;w=60". It returns -1 for anything else, and so
// for the -1 that some APIs send for "no limit".
func parseCount(text string) int64 {
	if i := strings.IndexAny(text, ",;"); i >= 0 {
		text = text[:i]
	}
	if n, ok := parseNumber(text); ok && n >= 0 {
		return int64(min(n, 1e15))
	}
	return -1
}

func parseNumber(text string) (float64, bool) {
	if text = strings.TrimSpace(text); text == "" {
		return 0, false
	}
	n, err := strconv.ParseFloat(text, 64)
	return n, err == nil && !math.IsNaN(n) && !math.IsInf(n, 0)
}

// parseReset is parseWait, but takes a large number as a Unix time in seconds, milliseconds,
// microseconds or nanoseconds.
func parseReset(text string, header http.Header) time.Duration {
	n, ok := parseNumber(text)
	if !ok || n < 1e9 {
		return parseWait(text, time.Second, header)
	}
	if n < 1e11 {
		n *= 1000
	}
	for n >= 1e14 {
		n /= 1000
	}
	return toWait(math.Ceil(n)-float64(answeredAt(header).UnixMilli()), time.Millisecond)
}

var dateLayouts = []string{http.TimeFormat, time.RFC3339, "2006-01-02T15:04Z07:00", time.RFC850, time.ANSIC, time.RFC1123Z, time.RFC1123}

// parseWait reads a number of units, a duration such as 6m0s, or a date. It returns 0 for no hint.
func parseWait(text string, unit time.Duration, header http.Header) time.Duration {
	if text = strings.TrimSpace(text); text == "" {
		return 0
	}
	if n, ok := parseNumber(text); ok {
		return toWait(n, unit)
	}
	if d, err := time.ParseDuration(text); err == nil {
		return toWait(1, d)
	}
	for _, layout := range dateLayouts {
		if date, err := time.Parse(layout, text); err == nil {
			return toWait(1, date.Sub(answeredAt(header)))
		}
	}
	return 0
}

// answeredAt is the time on the API's own clock. Date is rounded down, so a wait that is measured
// from it is never too short.
func answeredAt(header http.Header) time.Time {
	if date, err := http.ParseTime(header.Get("Date")); err == nil {
		return date
	}
	return time.Now()
}

// toWait returns n units, rounded up and kept between 0 and maxWait.
func toWait(n float64, unit time.Duration) time.Duration {
	if d := math.Ceil(n * float64(unit)); d > 0 {
		return time.Duration(min(d, float64(maxWait)))
	}
	return 0
}
