package test

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/config/recipes"
	"github.com/shaper/shaper/stats"
)

// vendor is how an API's maker describes it. No live API is called.
type vendor struct {
	// url, headers and body are the request for the recipe's own example, whose body is the default.
	// Each variable is set to its own name in lower case. In body, $ID stands for an ID of the message.
	url     string
	headers []string
	body    string

	ok, throttled canned
	// hinted says that throttled asks for vendorWait.
	hinted bool
	// permanent answers end a message, and revoked ones hold the backlog.
	permanent, revoked []canned
}

// vendorWait is longer than any recipe's own spacing, so that obeying it can be told from that.
const vendorWait = 2 * time.Second

var vendors = map[string]vendor{
	"slack": {
		url:       "https://slack.com/api/chat.postMessage",
		headers:   []string{"Authorization: Bearer slack_token", "Content-Type: application/json; charset=utf-8"},
		ok:        can(200, `{"ok":true,"channel":"C0123456789","ts":"1503435956.000247"}`),
		throttled: can(429, `{"ok":false,"error":"ratelimited"}`, "Retry-After: 2"), hinted: true,
		permanent: []canned{can(200, `{"ok":false,"error":"channel_not_found"}`)},
		revoked:   []canned{can(200, `{"ok":false,"error":"token_revoked"}`), can(200, `{"ok":false,"error":"org_login_required"}`)},
	},
	"discord": {
		url:       "https://discord.com/api/v10/channels/123456789012345678/messages",
		headers:   []string{"Authorization: Bot discord_token", "User-Agent: DiscordBot (https://github.com/shaper/shaper, 1)"},
		body:      `{"content":"Hello","enforce_nonce":true,"nonce":"$ID"}`,
		ok:        can(200, `{"id":"1"}`, "X-RateLimit-Limit: 5", "X-RateLimit-Remaining: 4", "X-RateLimit-Reset-After: 1.000"),
		throttled: can(429, `{"message":"You are being rate limited.","retry_after":1.57,"global":false}`, "Retry-After: 2"), hinted: true,
		permanent: []canned{can(403, `{"message":"Missing Permissions","code":50013}`), can(404, `{"message":"Unknown Channel","code":10003}`)},
		revoked:   []canned{can(401, `{"message":"401: Unauthorized","code":0}`)},
	},
	"telegram": {
		url:       "https://api.telegram.org/bot${TELEGRAM_TOKEN}/sendMessage",
		headers:   []string{"Content-Type: application/json"},
		ok:        can(200, `{"ok":true,"result":{"message_id":1}}`),
		throttled: can(429, `{"ok":false,"error_code":429,"parameters":{"retry_after":2}}`), hinted: true,
		permanent: []canned{can(403, `{"ok":false,"error_code":403,"description":"Forbidden: bot was blocked by the user"}`)},
		revoked:   []canned{can(401, `{"ok":false,"error_code":401,"description":"Unauthorized"}`)},
	},
	"github": {
		url:       "https://api.github.com/repos/my-org/my-repo/issues",
		headers:   []string{"Authorization: Bearer github_token", "Accept: application/vnd.github+json", "User-Agent: shaper"},
		ok:        can(201, `{"number":1}`, "X-RateLimit-Remaining: 4999", "X-RateLimit-Reset: $RESET"),
		throttled: can(403, `{"message":"API rate limit exceeded"}`, "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: $RESET"), hinted: true,
		permanent: []canned{can(422, `{"message":"Validation Failed"}`, "X-RateLimit-Remaining: 4998", "X-RateLimit-Reset: $RESET")},
		revoked:   []canned{can(401, `{"message":"Bad credentials"}`)},
	},
	"stripe": {
		url:       "https://api.stripe.com/v1/customers",
		headers:   []string{"Authorization: Bearer stripe_key", "Content-Type: application/x-www-form-urlencoded"},
		body:      "email=ada%40example.com&name=Ada",
		ok:        can(200, `{"id":"cus_1","object":"customer"}`),
		throttled: can(429, `{"error":{"type":"invalid_request_error","code":"rate_limit"}}`),
		permanent: []canned{can(400, `{"error":{"code":"email_invalid"}}`), can(500, `{"error":{"type":"api_error"}}`, "Stripe-Should-Retry: false")},
		revoked:   []canned{can(401, `{"error":{"type":"invalid_request_error","code":"api_key_expired"}}`)},
	},
	"twilio": {
		url:       "https://api.twilio.com/2010-04-01/Accounts/${TWILIO_ACCOUNT_SID}/Messages.json",
		headers:   []string{"Authorization: Basic dHdpbGlvX2FjY291bnRfc2lkOnR3aWxpb19hdXRoX3Rva2Vu", "Content-Type: application/x-www-form-urlencoded"},
		body:      "Body=Hello&From=%2B15555550100&To=%2B15555550101",
		ok:        can(201, `{"sid":"SM1","status":"queued"}`),
		throttled: can(429, `{"code":20429,"message":"Too Many Requests","status":429}`),
		permanent: []canned{can(400, `{"code":21211,"status":400}`)},
		revoked:   []canned{can(401, `{"code":20003,"message":"Authenticate","status":401}`)},
	},
	"openai": {
		url:       "https://api.openai.com/v1/responses",
		headers:   []string{"Authorization: Bearer openai_api_key"},
		ok:        can(200, `{"object":"response","error":null}`, "x-ratelimit-limit-requests: 500", "x-ratelimit-remaining-requests: 499", "x-ratelimit-reset-requests: 120ms"),
		throttled: can(429, `{"error":{"type":"tokens","code":"rate_limit_exceeded"}}`, "retry-after-ms: 2000"), hinted: true,
		permanent: []canned{
			can(400, `{"error":{"type":"invalid_request_error","code":"context_length_exceeded"}}`),
			can(429, `{"error":{"message":"Request too large for gpt-4o on tokens per min (TPM)","code":"rate_limit_exceeded"}}`),
		},
		revoked: []canned{
			can(429, `{"error":{"type":"insufficient_quota","code":"insufficient_quota"}}`),
			can(401, `{"error":{"type":"invalid_request_error","code":"invalid_api_key"}}`),
		},
	},
	"anthropic": {
		url:       "https://api.anthropic.com/v1/messages",
		headers:   []string{"x-api-key: anthropic_api_key", "anthropic-version: 2023-06-01"},
		ok:        can(200, `{"type":"message","role":"assistant"}`),
		throttled: can(429, `{"type":"error","error":{"type":"rate_limit_error"}}`, "retry-after: 2"), hinted: true,
		permanent: []canned{can(400, `{"type":"error","error":{"type":"invalid_request_error","message":"max_tokens: Field required"}}`)},
		revoked: []canned{
			can(400, `{"type":"error","error":{"type":"invalid_request_error","message":"Your credit balance is too low to access the Anthropic API."}}`),
			can(401, `{"type":"error","error":{"type":"authentication_error"}}`),
		},
	},
	"shopify": {
		url:     "https://${SHOPIFY_SHOP}.myshopify.com/admin/api/2026-10/graphql.json",
		headers: []string{"X-Shopify-Access-Token: issued-token"},
		ok:      can(200, `{"data":{"tagsAdd":{"userErrors":[]}}}`),
		throttled: can(200, `{"errors":[{"message":"Throttled","extensions":{"code":"THROTTLED"}}],`+
			`"extensions":{"cost":{"requestedQueryCost":202,"throttleStatus":{"currentlyAvailable":2,"restoreRate":100.0}}}}`), hinted: true,
		permanent: []canned{
			can(200, `{"errors":[{"message":"No such field","extensions":{"code":"undefinedField"}}]}`),
			can(200, `{"data":{"tagsAdd":{"userErrors":[{"field":["id"],"message":"Not found"}]}}}`),
			can(200, `{"data":{"orderCancel":{"orderCancelUserErrors":[{"message":"Already cancelled"}]}}}`),
			can(200, `{"errors":[{"extensions":{"code":"ACCESS_DENIED"}}],"data":{"orderCreate":{"order":{"customer":null}}}}`),
		},
		revoked: []canned{can(401, `{"errors":"[API] Invalid API key or access token"}`), can(402, `{"errors":"Unavailable Shop"}`)},
	},
	"hubspot": {
		url:       "https://api.hubapi.com/crm/v3/objects/contacts/batch/upsert",
		headers:   []string{"Authorization: Bearer hubspot_token"},
		body:      `{"inputs":[{"id":"ada@example.com","idProperty":"email","objectWriteTraceId":"$ID","properties":{"firstname":"Ada"}}]}`,
		ok:        can(200, `{"status":"COMPLETE","results":[{"id":"1"}]}`),
		throttled: can(429, `{"status":"error","errorType":"RATE_LIMIT","policyName":"TEN_SECONDLY_ROLLING"}`),
		permanent: []canned{can(400, `{"status":"error","category":"VALIDATION_ERROR"}`), can(207, `{"status":"COMPLETE","results":[],"numErrors":1}`)},
		revoked:   []canned{can(401, `{"status":"error","category":"INVALID_AUTHENTICATION"}`)},
	},
	"sendgrid": {
		url:     "https://api.sendgrid.com/v3/mail/send",
		headers: []string{"Authorization: Bearer sendgrid_api_key"},
		body: `{"content":[{"type":"text/plain","value":"Hello, Ada"}],"from":{"email":"me@example.com"},` +
			`"personalizations":[{"to":[{"email":"ada@example.com"}]}],"subject":"Hello"}`,
		ok:        can(202, ""),
		throttled: can(429, `{"errors":[{"field":null,"message":"too many requests"}]}`, "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: $RESET"), hinted: true,
		permanent: []canned{can(400, `{"errors":[{"field":"from.email","message":"Invalid from email address"}]}`)},
		revoked:   []canned{can(401, `{"errors":[{"message":"Maximum credits exceeded"}]}`)},
	},
}

// canned is an answer. In a header, $RESET is the Unix time once vendorWait has passed.
type canned struct {
	status  int
	body    string
	headers []string
}

func can(status int, body string, headers ...string) canned { return canned{status, body, headers} }

func (a canned) write(w http.ResponseWriter, _ call) {
	now := time.Now()
	w.Header().Set("Date", now.UTC().Format(http.TimeFormat))
	for _, header := range a.headers {
		name, value, _ := strings.Cut(header, ": ")
		w.Header().Add(name, strings.ReplaceAll(value, "$RESET", strconv.FormatInt(now.Add(vendorWait).Unix(), 10)))
	}
	w.WriteHeader(a.status)
	fmt.Fprint(w, a.body)
}

// inTurn has the API give these answers to its next calls, and the last to all after them.
func (a *api) inTurn(answers ...canned) {
	next := make(chan canned, len(answers))
	for _, answer := range answers {
		next <- answer
	}
	a.Answer(func(w http.ResponseWriter, c call) {
		select {
		case answer := <-next:
			answer.write(w, c)
		default:
			answers[len(answers)-1].write(w, c)
		}
	})
}

var (
	recipeOrigin   = regexp.MustCompile(`(?m)^url = "(https://[^/]+)`)
	recipeTokenURL = regexp.MustCompile(`(?m)^token_url = .*`)
	messageID      = regexp.MustCompile(`"[0-9a-f]{24,32}"`)
	recipeExample  = regexp.MustCompile(`(?m)^#   shaper publish (\S+) '(.*)'$`)
	recipeVariable = regexp.MustCompile(`\$\{(\w+)\}`)
)

func TestRecipes(t *testing.T) {
	t.Parallel()
	for _, name := range slices.DeleteFunc(recipes.Names(), func(name string) bool { return name == recipes.Starter || slices.Contains(lookupRecipes, name) }) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, ok := vendors[name]
			if !ok {
				t.Fatal("the recipe has no mock")
			}
			v.try(t, name)
		})
	}
}

// startRecipe runs what init writes, but against the API. With one attempt, any answer that uses an
// attempt makes a dead letter.
func startRecipe(t *testing.T, name string, a *api) (w *worker, recipe string) {
	w = newWorker(t, "")
	w.run("init", "--recipe", name, "--force")
	text, err := os.ReadFile(w.path)
	must(t, err)
	recipe = string(text)
	if strings.Count(recipe, "\nurl = ") != 1 || !recipeOrigin.MatchString(recipe) {
		t.Fatal("the recipe cannot be pointed at the mock")
	}
	for _, match := range recipeVariable.FindAllStringSubmatch(recipe, -1) {
		w.env = append(w.env, match[1]+"="+strings.ToLower(match[1]))
	}
	issuer := newAPI(t)
	issuer.inTurn(can(200, `{"access_token":"issued-token","expires_in":86399}`, "Content-Type: application/json"))
	local := recipeTokenURL.ReplaceAllLiteralString(recipe, `token_url = "`+issuer.URL+`"`)
	w.write("shaper.toml", recipeOrigin.ReplaceAllLiteralString(local, `url = "`+a.URL)+"[route.retry]\nattempts = 1\nbackoff = '50ms'\n")
	return w.start(), recipe
}

func (v vendor) try(t *testing.T, name string) {
	a := newAPI(t)
	w, recipe := startRecipe(t, name, a)
	example := recipeExample.FindStringSubmatch(recipe)
	publish := func(count int) { w.run("publish", example[1], example[2], "--count", strconv.Itoa(count)) }

	a.inTurn(v.throttled, v.ok)
	publish(1)
	w.awaitOutcomes(1, 0, 0)
	calls := a.await(2)
	v.checkRequest(t, calls[0], recipeOrigin.FindStringSubmatch(recipe)[1], example[2])
	if gap := calls[1].At.Sub(calls[0].At); v.hinted && gap < vendorWait {
		t.Errorf("asked to wait %v, it called again after %v", vendorWait, gap)
	}
	if first, again := calls[0].IdempotencyKey(), calls[1].IdempotencyKey(); first == "" || first != again {
		t.Errorf("the idempotency keys are %q and %q", first, again)
	}

	for i, answer := range v.permanent {
		a.inTurn(answer)
		publish(1)
		w.awaitOutcomes(1, 0, i+1)
	}
	if letters := w.run("dlq", "list", "--json"); strings.Count(letters, `"reason":"rejected"`) != len(v.permanent) {
		t.Errorf("not all are rejected: %s", letters)
	}

	// The last of these answers is given twice, so all have been judged by the time that it is.
	before := len(a.Calls())
	a.inTurn(v.revoked...)
	publish(2)
	a.await(before + len(v.revoked) + 1)
	w.until("an outage of the route or of its one line", func() bool {
		route := w.route(name)
		return route.State == stats.StateOutage || route.LinesIn.Outage == 1
	})
	a.inTurn(v.ok)
	w.awaitOutcomes(3, 0, len(v.permanent))
	if throttled := w.route(name).Totals.Throttled; throttled != 1 {
		t.Errorf("%d answers counted as throttled, want only the first", throttled)
	}
}

func (v vendor) checkRequest(t *testing.T, c call, origin, example string) {
	t.Helper()
	lower := func(url string) string { return os.Expand(url, strings.ToLower) }
	if got := lower(origin) + c.Path; got != lower(v.url) {
		t.Errorf("the URL is %s, want %s", got, lower(v.url))
	}
	for _, header := range v.headers {
		if name, want, _ := strings.Cut(header, ": "); c.Header.Get(name) != want {
			t.Errorf("%s is %q, want %q", name, c.Header.Get(name), want)
		}
	}
	if want := cmp.Or(v.body, example); messageID.ReplaceAllLiteralString(c.Body, `"$ID"`) != want {
		t.Errorf("the body is %s, want %s", c.Body, want)
	}
}
