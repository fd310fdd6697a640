package httpsink

import "time"

// How APIs say "slow down". Header names are in net/http's canonical form.

// waitDialects are the ways to ask for a pause. The first that gives one wins. A fallback counts
// only if the answer does not say when a used-up quota resets.
var waitDialects = []waitDialect{
	{header: "Retry-After-Ms", unit: time.Millisecond},      // OpenAI
	{header: "X-Ms-Retry-After-Ms", unit: time.Millisecond}, // Azure
	{header: "Retry-After", unit: time.Second},
	{json: jsonPath{"parameters", "retry_after"}, unit: time.Second},      // Telegram
	{json: jsonPath{"retry_after"}, unit: time.Second},                    // Discord
	{json: jsonPath{"error", "details", "retryDelay"}, unit: time.Second}, // Google
	{ // Shopify GraphQL
		needed:    "extensions.cost.requestedQueryCost",
		available: "extensions.cost.throttleStatus.currentlyAvailable",
		perSecond: "extensions.cost.throttleStatus.restoreRate",
	},
	{text: "secondary rate", unit: time.Minute, fallback: true},                           // GitHub
	{json: jsonPath{"policyName"}, text: "DAILY", unit: 10 * time.Minute, fallback: true}, // HubSpot, whose midnight is not given
}

// waitDialect finds a wait in one of four ways.
type waitDialect struct {
	// A header, or a json field, holds a number of units, a duration or a date.
	header string
	json   jsonPath
	unit   time.Duration
	// text in the body, or as the json field, stands for one unit.
	text string
	// These JSON fields give the points that a call needs, the points that are available, and how fast points
	// return.
	needed, available, perSecond string

	fallback bool
}

// quotaDialects are the headers that announce a quota. All that are present count.
var quotaDialects = []quotaDialect{
	// GitHub, Discord, SendGrid, Jira, Reddit
	{remaining: "X-Ratelimit-Remaining", resets: []string{"X-Ratelimit-Reset-After", "X-Ratelimit-Reset"}, limit: "X-Ratelimit-Limit"},
	// X
	{remaining: "X-Rate-Limit-Remaining", resets: []string{"X-Rate-Limit-Reset"}, limit: "X-Rate-Limit-Limit"},
	// IETF drafts to 06, Zendesk
	{remaining: "Ratelimit-Remaining", resets: []string{"Ratelimit-Reset"}, limit: "Ratelimit-Limit"},
	// IETF draft 07, and drafts from 08
	{within: "Ratelimit", remaining: "remaining", resets: []string{"reset"}, limit: "limit"},
	{within: "Ratelimit", list: true, remaining: "r", resets: []string{"t"}},
	// OpenAI
	refilling("X-Ratelimit-%s-Requests", false),
	refilling("X-Ratelimit-%s-Tokens", true),
	// Anthropic
	refilling("Anthropic-Ratelimit-Requests-%s", false),
	refilling("Anthropic-Ratelimit-Tokens-%s", true),
	refilling("Anthropic-Ratelimit-Input-Tokens-%s", true),
	refilling("Anthropic-Ratelimit-Output-Tokens-%s", true),
	// Shopify REST: 40 drain at 2 a second, and larger buckets in proportion.
	{usedOfLimit: "X-Shopify-Shop-Api-Call-Limit", drainsIn: 20 * time.Second, refills: true},
}

// quotaDialect is one way to announce a quota.
type quotaDialect struct {
	// These name headers, or parameters of the header within. Of resets, the first that is usable wins.
	remaining, limit string
	resets           []string
	within           string
	// list says that the header named by within has a quota for each of its comma-separated items.
	list bool
	// usedOfLimit is a header such as 1/40, for a bucket that empties in drainsIn when it is full.
	usedOfLimit string
	drainsIn    time.Duration

	// refills says that the quota comes back steadily, and that its reset is when it will be full.
	refills bool
	// tokens says that the quota counts something other than calls.
	tokens bool
}

const (
	// quotaMark is in the name of every header in quotaDialects.
	quotaMark = "imit"
	// globalHeader says that a limit covers all of the account's calls (Discord).
	globalHeader = "X-Ratelimit-Global"
	// tooLargeEver starts the message of a 429 to a request that is larger than the whole limit, so
	// that no wait can help (OpenAI).
	tooLargeEver = "Request too large"
)

// shouldRetryHeaders say whether a failure is worth repeating (Stripe; Anthropic and OpenAI).
var shouldRetryHeaders = []string{"Stripe-Should-Retry", "X-Should-Retry"}
