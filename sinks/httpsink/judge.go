package httpsink

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/shaper/shaper/shaper"
)

// judge says what replies mean. It is immutable.
type judge struct {
	rules []rule
	// These are blanked out of an Answer's Detail and Body.
	inDetail, inBody secrets
}

// minBodySecret is the shortest secret that is blanked out of the body given for results. A shorter
// one, such as a region or a port, occurs by chance, and blanking it would spoil the result.
const minBodySecret = 8

// answer judges the reply to a call with these messages, and reports whether a rule decided.
// callSecrets are those that this call alone carried, such as its token.
func (j judge) answer(r *reply, messages []*shaper.Message, callSecrets secrets) (answer shaper.Answer, ruled bool) {
	verdict, ruled := applyRules(j.rules, r, messages)
	if r.fault != "" {
		if !ruled {
			verdict.outcome = shaper.Failed
		}
		return shaper.Answer{Outcome: verdict.outcome, Detail: string(r.body), MayHaveActed: true}, ruled
	}

	quotas := readQuotas(r.header)
	answer = shaper.Answer{Outcome: shaper.Delivered, Status: r.status, Truncated: r.truncated, Quota: quotas.tightest}
	if ruled {
		answer.Outcome, answer.Only = verdict.outcome, verdict.only
	}
	if failed := answer.Outcome != shaper.Delivered || !ruled && r.status/100 != 2; failed {
		wait, asked := readWait(r, quotas)
		if !ruled {
			answer.Outcome = meaning(r, asked || quotas.usedUp)
		}
		answer.Wait = wait
		if q := &answer.Quota; wait > 0 && q.Remaining == 0 && q.Reset > wait {
			q.Reset = wait // Retry-After wins over the reset of a quota, as the IETF draft says.
		}
		answer.WholeRoute = answer.Outcome == shaper.Throttled && isGlobal(r)
		answer.MayHaveActed = verdict.only == nil && answer.Outcome != shaper.Throttled && mayHaveActed(r.status)
		quoted := r.body
		if verdict.only != nil {
			quoted = verdict.failures
		}
		answer.Detail = summary(r.status, j.inDetail.blank(callSecrets.blank(quoted, 1), 1))
	} else if r.truncated {
		answer.Detail = fmt.Sprintf("only the first %d MiB of the answer was read", len(r.body)>>20)
	}
	answer.Body = j.inBody.blank(callSecrets.blank(r.body, minBodySecret), minBodySecret)
	return answer, ruled
}

func (j judge) hasRuleFor(fault Fault) bool {
	return slices.ContainsFunc(j.rules, func(r rule) bool { return r.Error == fault })
}

// meaning is the outcome of a failure that no rule matches.
func meaning(r *reply, askedToWait bool) shaper.Outcome {
	advice := retryAdvice(r)
	switch {
	case r.status == http.StatusProxyAuthRequired, r.status == http.StatusNetworkAuthenticationRequired:
		return shaper.Outage // A proxy or a portal answered, and the API was not reached.
	case r.status == http.StatusTooManyRequests && strings.HasPrefix(r.json().Get("error.message").Str, tooLargeEver):
		return shaper.Rejected
	case r.status == http.StatusTooManyRequests, askedToWait:
		return shaper.Throttled
	case advice == "true", r.status >= 500 && advice != "false":
		return shaper.Failed
	}
	switch r.status {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusRequestTimeout, http.StatusMisdirectedRequest, http.StatusTooEarly:
		return shaper.Failed
	}
	return shaper.Rejected
}

// retryAdvice returns "true" or "false" if the API says whether a failure is worth repeating.
func retryAdvice(r *reply) string {
	for _, name := range shouldRetryHeaders {
		if advice := first(r.header[name]); advice != "" {
			return strings.ToLower(advice)
		}
	}
	return ""
}

// mayHaveActed reports whether a call with this status may have been carried out, wholly or in part.
// A 302 or 303 often follows a POST that succeeded, and a 409 can mean that an earlier call with the
// same idempotency key is still running.
func mayHaveActed(status int) bool {
	return status/100 == 2 || status >= 500 && status != http.StatusNetworkAuthenticationRequired ||
		status == http.StatusFound || status == http.StatusSeeOther || status == http.StatusConflict
}
