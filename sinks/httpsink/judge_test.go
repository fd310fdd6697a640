package httpsink

import (
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

// replyOf takes headers as lines. The API's clock stands at Unix time 1772360100, far from ours.
func replyOf(status int, headers, body string) *reply {
	r := &reply{status: status, header: http.Header{"Date": {"Sun, 01 Mar 2026 10:15:00 GMT"}}, body: []byte(body)}
	for line := range strings.Lines(headers) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ": ")
		r.header.Add(name, value)
	}
	return r
}

func TestStatuses(t *testing.T) {
	t.Parallel()
	for outcome, statuses := range map[shaper.Outcome][]int{
		shaper.Delivered: {200, 202, 299},
		shaper.Throttled: {429},
		shaper.Failed:    {401, 403, 408, 421, 425, 500, 503},
		shaper.Outage:    {407, 511},
		shaper.Rejected:  {301, 400, 404, 409, 422},
	} {
		for _, status := range statuses {
			sinktest.Equal(t, http.StatusText(status), judged(judge{}, replyOf(status, "", "")).Outcome, outcome)
		}
	}
	sinktest.Expect(t, judged(judge{}, replyOf(409, "Stripe-Should-Retry: true", "")), shaper.Failed, "409")
	sinktest.Expect(t, judged(judge{}, replyOf(500, "Stripe-Should-Retry: false", "")), shaper.Rejected, "500")
	sinktest.Expect(t, judged(judge{}, replyOf(401, "Stripe-Should-Retry: false", "")), shaper.Failed, "401")
	sinktest.Expect(t, judged(judge{}, replyOf(400, "X-RateLimit-Remaining: 5\nX-RateLimit-Reset: 9", "")), shaper.Rejected, "400")
	sinktest.Equal(t, "global", judged(judge{}, replyOf(429, "X-RateLimit-Global: true", "")).WholeRoute, true)
	sinktest.Equal(t, "wait after a 202", judged(judge{}, replyOf(202, "Retry-After: 9", "")).Wait, 0)
}

func TestAdviceInAFailure(t *testing.T) {
	t.Parallel()
	sinktest.Expect(t, judged(judge{}, replyOf(400, "x-should-retry: true", "")), shaper.Failed, "400")
	sinktest.Expect(t, judged(judge{}, replyOf(529, "x-should-retry: false", "")), shaper.Rejected, "529")
	sinktest.Expect(t, judged(judge{}, replyOf(429, "", `{"error":{"message":"Request too large for gpt-4o"}}`)), shaper.Rejected, "too large")
	sinktest.Equal(t, "global in the body", judged(judge{}, replyOf(429, "", `{"global":true}`)).WholeRoute, true)
	both := judged(judge{}, replyOf(429, "Retry-After: 1\nRateLimit: \"day\";r=0;t=3600", ""))
	sinktest.Equal(t, "the longer of wait and reset", max(both.Wait, both.Quota.Reset), time.Second)
	for status, want := range map[int]bool{500: true, 504: true, 303: true, 409: true, 400: false, 429: false, 407: false} {
		sinktest.Equal(t, fmt.Sprint("may have acted on ", status), judged(judge{}, replyOf(status, "", "")).MayHaveActed, want)
	}
}

func TestRulesNameTheFailedItems(t *testing.T) {
	t.Parallel()
	messages := []*shaper.Message{{Body: []byte(`{"id":7}`)}, {Body: []byte(`{"id":"b"}`)}, {Body: []byte(`{"id":9}`)}}
	byIndex := Rule{Items: "errors", ItemIndex: "index", Outcome: shaper.Rejected}
	byID := Rule{Items: "failed", ItemID: ".", MessageID: "{json.id}", Outcome: shaper.Dropped}
	inOrder := Rule{Items: ".", JSON: "error", Outcome: shaper.Rejected}
	busy := Rule{Items: ".", JSON: "error", Equals: "busy", Outcome: shaper.Failed}
	harmless := Rule{Items: ".", JSON: "error", Equals: "exists", Outcome: shaper.Delivered}
	for _, c := range []struct {
		rules   []Rule
		status  int
		body    string
		outcome shaper.Outcome
		only    []int
	}{
		{[]Rule{byIndex}, 207, `{"errors":[{"index":2},{"index":0},{"index":2}]}`, shaper.Rejected, []int{0, 2}},
		{[]Rule{byIndex}, 200, `{"errors":[]}`, shaper.Delivered, nil},
		{[]Rule{byIndex}, 207, `{"errors":[{"index":0},{"index":3}]}`, shaper.Rejected, nil},
		{[]Rule{byIndex}, 500, `{"errors":[{"index":0}]}`, shaper.Failed, nil},
		{[]Rule{byID}, 207, `{"failed":[9,"b"]}`, shaper.Dropped, []int{1, 2}},
		{[]Rule{byID}, 207, `{"failed":[8]}`, shaper.Rejected, nil},
		{[]Rule{inOrder}, 200, `[{"error":null},{"error":{"why":1}},{}]`, shaper.Rejected, []int{1}},
		{[]Rule{inOrder}, 200, `[{"error":1}]`, shaper.Rejected, nil},
		{[]Rule{harmless, busy, inOrder}, 200, `[{"error":"exists"},{"error":"bad"},{"error":"busy"}]`, shaper.Failed, []int{1, 2}},
		{[]Rule{harmless, inOrder}, 200, `[{"error":"exists"},{},{}]`, shaper.Delivered, nil},
	} {
		rules, err := compileRules(c.rules)
		if err != nil {
			t.Fatal(err)
		}
		answer, _ := judge{rules: rules}.answer(replyOf(c.status, "", c.body), messages, nil)
		if answer.Outcome != c.outcome || !reflect.DeepEqual(answer.Only, c.only) {
			t.Errorf("%s: got outcome %d for %v, want %d for %v", c.body, answer.Outcome, answer.Only, c.outcome, c.only)
		}
	}
}

func TestWaits(t *testing.T) {
	t.Parallel()
	const s, ms = time.Second, time.Millisecond
	for _, c := range []struct {
		status        int
		headers, body string
		want          time.Duration
	}{
		{503, "Retry-After: 2.5", "", 2500 * ms},
		{429, "Retry-After: Sun, 01 Mar 2026 10:15:07 GMT", "", 7 * s},
		{429, "Retry-After: Sunday, 01-Mar-26 10:15:07 GMT", "", 7 * s},
		{429, "Retry-After: Sun Mar  1 10:15:07 2026", "", 7 * s},
		{429, "Retry-After: Sun, 01 Mar 2026 10:14:00 GMT", "", 0},
		{503, "Retry-After: 0", "", 0},
		{429, "Retry-After: -5", "", 0},
		{429, "Retry-After: soon", "", 0},
		{429, "Retry-After: NaN", "", 0},
		{429, "Retry-After: 99999999999999999999999", "", 24 * time.Hour},
		{429, "Retry-After-Ms: 250\nRetry-After: 1", "", 250 * ms},
		{403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1772360130", "", 30 * s},
		{403, "x-ratelimit-remaining: 0", "", 0},
		{403, "x-ratelimit-remaining: 9\nx-ratelimit-reset: 1772360130", "a secondary rate limit", 60 * s},
		{403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1772360130", "a secondary rate limit", 30 * s},
		{429, "x-ratelimit-remaining: 9\nx-ratelimit-reset: 1772360130", "", 0},
		{429, "Retry-After: 65\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset-After: 64.5", "", 65 * s},
		{429, "Retry-After: 0\nX-RateLimit-Reset: 1772360190.125\nX-RateLimit-Reset-After: 64.5", "", 64500 * ms},
		{429, "X-RateLimit-Reset: 1772360101.125", "", 1125 * ms},
		{429, "X-RateLimit-Reset: 1772360101500", "", 1500 * ms},
		{429, "X-RateLimit-Reset: 1772360102000000", "", 2 * s},
		{429, "X-RateLimit-Reset: 1772360102000000000", "", 2 * s},
		{429, "Retry-After: 42700\nX-RateLimit-Reset-After: 43", `{"retry_after":42700}`, 43 * s},
		{429, "X-RateLimit-Reset-After: 120", `{"retry_after":120000}`, 120 * s},
		{429, "Retry-After: 600\nX-RateLimit-Reset-After: 1", `{"retry_after":599.2}`, 600 * s},
		{429, "X-RateLimit-Reset: 2026-03-01T10:17Z", "", 120 * s},
		{429, "x-rate-limit-remaining: 0\nx-rate-limit-reset: 1772361000", "", 900 * s},
		{429, "ratelimit-remaining: 0\nratelimit-reset: 41", "", 41 * s},
		{429, `RateLimit: "s";r=0;t=1, "m";r=0;t=30, "d";r=5;t=999`, "", 30 * s},
		{429, "x-ratelimit-limit-requests: 60\nx-ratelimit-remaining-requests: 0\nx-ratelimit-reset-requests: 1m0s", "", s},
		{429, "x-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 6m0s", "", 360 * s},
		{429, "", `{"ok":false,"parameters":{"retry_after":14}}`, 14 * s},
		{429, "", `{"retry_after":0.5}`, 500 * ms},
		{403, "", `{"error":{"details":[{"@type":"a"},{"retryDelay":"38s"}]}}`, 38 * s},
		{429, "", `{"policyName":"DAILY"}`, 600 * s},
		{429, "", `{"policyName":"TEN_SECONDLY_ROLLING"}`, 0},
	} {
		answer := judged(judge{}, replyOf(c.status, c.headers, c.body))
		sinktest.Equal(t, "outcome of "+c.headers+c.body, answer.Outcome, shaper.Throttled)
		sinktest.Equal(t, "wait of "+c.headers+c.body, answer.Wait, c.want)
	}
}

func TestQuotas(t *testing.T) {
	t.Parallel()
	quota := func(remaining int64, seconds float64, then int64) shaper.Quota {
		return shaper.Quota{Remaining: remaining, Reset: time.Duration(seconds * float64(time.Second)), Then: then}
	}
	tokens := "anthropic-ratelimit-tokens-limit: 1000\nanthropic-ratelimit-tokens-reset: 2026-03-01T10:15:50Z\nanthropic-ratelimit-tokens-remaining: "
	for headers, want := range map[string]shaper.Quota{
		"X-RateLimit-Remaining: 5":                                                                           {},
		"X-RateLimit-Remaining: -1\nX-RateLimit-Reset: 9":                                                    {},
		"X-RateLimit-Remaining: 0\nX-RateLimit-Reset: 0":                                                     {},
		"X-Ratelimit-Remaining: 98.0\nX-Ratelimit-Reset: 30":                                                 quota(98, 30, 0),
		"RateLimit-Remaining: 50\nRateLimit-Reset: 30\nRateLimit-Limit: 100, 100;w=60":                       quota(50, 30, 100),
		"RateLimit: limit=100, remaining=50, reset=30":                                                       quota(50, 30, 100),
		"RateLimit: \"day\";r=900;t=5000\nRateLimit: \"default\"; r=50; t=30":                                quota(50, 30, 0),
		"X-Shopify-Shop-Api-Call-Limit: 40/40":                                                               quota(0, 0.5, 1),
		"x-ratelimit-limit-requests: 10\nx-ratelimit-remaining-requests: 2\nx-ratelimit-reset-requests: 48s": quota(2, 6, 3),
		tokens + "500": {},
		tokens + "0":   quota(0, 1, 1),
	} {
		sinktest.Equal(t, headers, judged(judge{}, replyOf(200, headers, "")).Quota, want)
	}
}

func TestPlainAnswerAllocatesNothing(t *testing.T) {
	r := replyOf(200, "Content-Type: application/json", `{"ok":true}`)
	j := judge{inBody: newSecrets("a long secret")}
	sinktest.Equal(t, "allocations", testing.AllocsPerRun(100, func() { judged(j, r) }), 0)
}

func TestRules(t *testing.T) {
	t.Parallel()
	rules, err := compileRules([]Rule{
		{Status: []int{429}, JSON: "error.code", Equals: "insufficient_quota", Outcome: shaper.Outage},
		{JSON: "errors[].extensions.code", Equals: "THROTTLED", Outcome: shaper.Throttled},
		{JSON: "ok", Equals: false, Outcome: shaper.Rejected},
		{JSON: "codes.1", Equals: int64(9007199254740993), Outcome: shaper.Failed},
		{Status: []int{400}, BodyContains: "<Code>Throttling", Outcome: shaper.Throttled},
		{Status: []int{404, 410}, Outcome: shaper.Dropped},
		{Status: []int{409}, Outcome: shaper.Delivered},
	})
	if err != nil {
		t.Fatal(err)
	}
	j := judge{rules: rules}
	for _, c := range []struct {
		status int
		body   string
		want   shaper.Outcome
	}{
		{429, `{"error":{"code":"insufficient_quota"}}`, shaper.Outage},
		{429, `{"error":{"code":"rate_limit"}}`, shaper.Throttled},
		{200, `{"ok":false}`, shaper.Rejected},
		{404, `{"ok":false}`, shaper.Rejected},
		{200, `{"ok":"false"}`, shaper.Delivered},
		{200, `ok`, shaper.Delivered},
		{200, `{"codes":[1,9007199254740993]}`, shaper.Failed},
		{200, `{"codes":[9007199254740993,9007199254740992]}`, shaper.Delivered},
		{400, `<Code>Throttling</Code>`, shaper.Throttled},
		{400, ``, shaper.Rejected},
		{410, ``, shaper.Dropped},
		{409, ``, shaper.Delivered},
	} {
		sinktest.Equal(t, c.body, judged(j, replyOf(c.status, "", c.body)).Outcome, c.want)
	}
	answer := judged(j, replyOf(200, "", `{"errors":[{},{"extensions":{"code":"THROTTLED"}}],"extensions":{"cost":
		{"requestedQueryCost":110,"throttleStatus":{"currentlyAvailable":10,"restoreRate":50}}}}`))
	sinktest.Expect(t, answer, shaper.Throttled, "HTTP 200")
	sinktest.Equal(t, "wait", answer.Wait, 2*time.Second)
}

func FuzzHints(f *testing.F) {
	f.Add("0", "1e400", "60", `{"retry_after":1e99}`)
	f.Add("5/40", "r=0;t=2", "Fri, 31 Dec 9999 23:59:59 GMT", `{"error":{"details":[[[{"retryDelay":"-1s"}`)
	f.Fuzz(func(t *testing.T, remaining, reset, limit, body string) {
		for _, d := range quotaDialects {
			r := replyOf(429, "", body)
			for _, name := range append([]string{"Retry-After", d.within}, d.resets...) {
				r.header[name] = []string{reset}
			}
			r.header[d.remaining], r.header[d.usedOfLimit], r.header[d.limit] = []string{remaining}, []string{remaining}, []string{limit}
			a := judged(judge{}, r)
			q := a.Quota
			if a.Wait < 0 || a.Wait > maxWait || q != (shaper.Quota{}) && (q.Remaining < 0 || q.Then < 0 || q.Reset <= 0 || q.Reset > maxWait) {
				t.Errorf("wait %v, quota %+v", a.Wait, q)
			}
		}
	})
}

func judged(j judge, r *reply) shaper.Answer {
	answer, _ := j.answer(r, nil, nil)
	return answer
}
