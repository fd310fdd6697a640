package test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	webhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/shaper/shaper/stats"
)

const (
	fromTenants = `lookup = { bucket = "tenants" }`
	ownToken    = `sink.headers = { Authorization = "{lookup.token}" }`
)

func (w *worker) awaitHeldBy(text string) {
	w.t.Helper()
	w.until("the status to say "+text, func() bool { return strings.Contains(w.run("status", "--json"), text) })
}

func TestABadEntryHoldsItsLineUntilItIsMended(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey, fromTenants, ownToken, "retry.attempts = 1", limits("leaky_bucket {lookup.rate|10000/s} "+perKey)))
	r.flood(overWindow, "jobs.r.a")
	r.put("jobs.r.no:key", "")
	r.awaitLetters(1, "bad_message")
	w.awaitHeldBy("does not exist")

	w.run("lookup", "put", "r", "b", `{"token":"token-of-b"}`)
	r.put("jobs.r.b", "")
	r.api.awaitTo("/r/b", 1)
	w.awaitParked()
	w.awaitHeldBy("has no entry")
	kv, err := r.js.KeyValue(t.Context(), "tenants")
	must(t, err)
	for value, why := range map[string]string{
		`token-of-a`:                        "not a JSON object",
		`{"tokn":"token-of-a"}`:             "{lookup.token} has no value",
		`{"token":"token-of-a\n"}`:          "would break a header line",
		`{"token":"token-of-a","rate":"0"}`: "rate:",
	} {
		_, err := kv.PutString(t.Context(), "a", value)
		must(t, err)
		w.awaitHeldBy(why)
	}
	w.until("one line to count as having no entry", func() bool { return w.route("r").LinesIn.NoEntry == 1 })
	if shown := w.log() + w.run("status", "--json") + w.run("lookup", "list", "r"); len(r.api.to("/r/a")) > 0 || strings.Contains(shown, "token-of") {
		t.Errorf("%d calls were made with a bad entry, or a token is in:\n%s", len(r.api.to("/r/a")), shown)
	}
	w.run("lookup", "put", "r", "a", `{"token":"token-of-a"}`)
	w.awaitOutcomes(overWindow+1, 0, 1)
}

func TestLinesShareAnEntryAndFollowItsChanges(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		if c.Header.Get("Authorization") != "new-token" {
			http.Error(w, "bad token "+c.Header.Get("Authorization"), http.StatusUnauthorized)
		}
	})
	w := r.start(routeOn("r", perKey, `lookup = { bucket = "tenants", key = "{header.Shop}" }`, ownToken, `retry.backoff = "1h"`))
	w.run("lookup", "put", "r", "shop.1", `{"token":"old-token"}`)
	r.put("jobs.r.a", "", "Shop", "shop.1")
	r.put("jobs.r.b", "", "Shop", "shop.1")
	w.until("both calls to fail", func() bool { return w.route("r").Totals.Failed == 2 })

	// A field that no call uses ends no backoff, and a new token ends both.
	w.run("lookup", "put", "r", "shop.1", `{"token":"old-token","seen":1}`)
	w.run("lookup", "put", "r", "shop.2", `{"token":"new-token"}`)
	r.put("jobs.r.c", "", "Shop", "shop.2")
	r.api.settleAt("/", 3)
	w.run("lookup", "put", "r", "shop.1", `{"token":"new-token"}`)
	w.awaitOutcomes(3, 0, 0)

	must(t, r.js.DeleteKeyValue(t.Context(), "tenants"))
	w.until("the deletion to be noticed", func() bool { return w.route("r").State == stats.StateBlocked })
	r.put("jobs.r.a", "", "Shop", "shop.1")
	r.api.settleAt("/", 5)
	w.run("lookup", "put", "r", "shop.1", `{"token":"new-token"}`)
	w.awaitOutcomes(4, 0, 0)
}

func TestALookedUpQuotaKeepsWhatWasSpent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	route := func(rate string) string {
		return routeOn("r", fromTenants, limits("sliding_window "+rate+" "+perKey))
	}
	w := r.start(route("{lookup.rate}"))
	w.run("lookup", "put", "r", "a", `{"rate":"3/day"}`)
	r.flood(20, "jobs.r.a")
	r.api.settleAt("/", 3)
	w.stop()
	w.start()
	r.api.settleAt("/", 3)
	w.run("lookup", "put", "r", "a", `{"rate":"5/day"}`)
	r.api.settleAt("/", 5)
	w.run("rate", "set", "r", "7/day", "--key", "a")
	w.run("lookup", "put", "r", "a", `{"rate":"100/day"}`)
	r.api.settleAt("/", 7)

	// Once the file gives the rate again, the entry's no longer counts.
	w.run("lookup", "put", "r", "b", `{"rate":"1/day"}`)
	r.flood(20, "jobs.r.b")
	r.api.settleAt("/r/b", 1)
	r.reload(w, route("4/day"))
	r.api.settleAt("/r/b", 4)
}

func TestOverflowIsJudgedByTheTenantsOwnRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	kv, err := r.js.CreateKeyValue(t.Context(), jetstream.KeyValueConfig{Bucket: "tenants"})
	must(t, err)
	_, err = kv.PutString(t.Context(), "a", `{"plan":{"burst":4}}`)
	must(t, err)
	r.flood(10, "jobs.r.a")
	r.flood(10, "jobs.r.unknown")
	w := r.start(routeOn("r", fromTenants, `limit = [{ algorithm = "token_bucket", rate = "1/h", burst = "{lookup.plan.burst}", overflow = "drop", `+perKey+` }]`))
	r.api.settleAt("/", 4)
	w.run("lookup", "put", "r", "unknown", `{"plan":{"burst":10}}`)
	w.awaitOutcomes(14, 6, 0)
}

func TestHoursFollowALookedUpZone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	now := time.Now().UTC()
	hours := fmt.Sprintf(`hours = ["%s-%s"]`, now.Add(-time.Hour).Format("15:04"), now.Add(time.Hour).Format("15:04"))
	w := r.start(routeOn("r", perKey, fromTenants, hours, `timezone = "{lookup.zone}"`))
	w.run("lookup", "put", "r", "a", `{"zone":"Mars/Olympus"}`)
	r.put("jobs.r.a", "")
	w.awaitHeldBy("is not a time zone")
	w.run("lookup", "put", "r", "a", `{"zone":"Asia/Tokyo"}`)
	w.run("lookup", "put", "r", "b", `{"zone":"UTC"}`)
	r.put("jobs.r.b", "")
	r.api.awaitTo("/r/b", 1)
	r.api.settleAt("/", 1)
	w.run("lookup", "put", "r", "a", `{"zone":"UTC"}`)
	r.api.awaitTo("/r/a", 1)
}

func TestTimeToDrainIsKnownWithALookedUpZone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey, fromTenants, `hours = ["00:00-24:00"]`, `timezone = "{lookup.zone}"`, limits("leaky_bucket 1/h "+perKey)))
	w.run("lookup", "put", "r", "a", `{"zone":"UTC"}`)
	r.publish("jobs.r.a", 3)
	overAnHour := regexp.MustCompile(`"drain_seconds": ?\d{4}`)
	w.until("a time to drain", func() bool { return overAnHour.MatchString(w.run("status", "--json")) })
}

// lookupRecipes need entries, so they have tests of their own.
var lookupRecipes = []string{"webhooks", "shopify-app"}

// initRecipe writes a recipe, and returns a function that edits the file.
func initRecipe(t *testing.T, name string) (w *worker, replace func(old, with string)) {
	w = newWorker(t, "")
	w.run("init", "--recipe", name, "--force")
	return w, func(old, with string) {
		text, err := os.ReadFile(w.path)
		must(t, err)
		wantContains(t, string(text), old)
		w.write("shaper.toml", strings.Replace(string(text), old, with, 1))
	}
}

func TestTheWebhooksRecipe(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	w, replace := initRecipe(t, "webhooks")
	secrets := []string{"whsec_" + base64.StdEncoding.EncodeToString([]byte("the new key")), base64.StdEncoding.EncodeToString([]byte("the old key"))}
	w.run("lookup", "put", "webhooks", "acme", fmt.Sprintf(`{"url":"%s/in?v=1","secret":%q}`, a.URL, strings.Join(secrets, " ")))
	w.start().run("publish", "webhooks.acme", `{"type":"invoice.paid"}`)
	w.awaitHeldBy("allow_networks")
	a.settleAt("/", 0)

	replace("# allow_networks", "allow_networks")
	c := a.awaitTo("/in?v=1", 1)[0]
	for _, secret := range secrets {
		verifier, err := webhooks.NewWebhook(secret)
		must(t, err)
		must(t, verifier.Verify([]byte(c.Body), c.Header))
	}
	if id := c.Header.Get("Webhook-Id"); id != c.IdempotencyKey() {
		t.Errorf("webhook-id is %q, and the idempotency key %q", id, c.IdempotencyKey())
	}

	a.inTurn(can(410, "gone: "+a.URL+"/in?v=1 "+secrets[1]))
	w.run("publish", "webhooks.acme", "{}")
	w.awaitOutcomes(1, 0, 1)
	if letters := w.run("dlq", "list", "--detail", "410", "--json"); !strings.Contains(letters, "gone: *** ***") {
		t.Errorf("looked-up values are not blanked in %s", letters)
	}
	a.inTurn(can(404, ""), can(200, ""))
	w.run("publish", "webhooks.acme", "{}")
	w.until("the 404 to be retried, not dead-lettered", func() bool { return w.route("webhooks").Totals.Failed == 1 })
	w.run("resume", "webhooks", "--now")
	w.awaitOutcomes(2, 0, 1)
}

func TestTheShopifyAppRecipe(t *testing.T) {
	t.Parallel()
	a := newAPI(t)
	a.Answer(func(w http.ResponseWriter, c call) {
		if shop, _, _ := strings.Cut(c.Path[1:], "/"); c.Header.Get("X-Shopify-Access-Token") != "token-of-"+shop {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	w, replace := initRecipe(t, "shopify-app")
	replace("https://{subject.2}.myshopify.com", a.URL+"/{subject.2}")
	w.start()
	w.run("lookup", "put", "shopify-app", "plus", `{"token":"token-of-plus","restore_rate":1000.0,"maximum":20000.0}`)
	w.run("lookup", "put", "shopify-app", "small", `{"token":"revoked"}`)
	w.run("publish", "shopify.small", "{}")
	w.run("publish", "shopify.plus", "{}", "-H", "Cost: 5000")
	a.awaitTo("/plus/", 1)
	w.until("one shop's outage", func() bool { return w.route("shopify-app").LinesIn.Outage == 1 })
	w.run("lookup", "put", "shopify-app", "small", `{"token":"token-of-small"}`)
	w.awaitOutcomes(2, 0, 0)
}

func TestDocumentedLookupPermissionsAreEnough(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/guarantees.md")
	must(t, err)
	conf := string(regexp.MustCompile("(?s)```conf\r?\n(.*?)```").FindSubmatch(page)[1])
	row := regexp.MustCompile("(?m)^\\| a `lookup` .*").FindString(string(page))
	reading, writing, _ := strings.Cut(row, "For `shaper lookup")
	grant := func(text string) (subjects string) {
		for _, subject := range regexp.MustCompile("`(\\$[^`]+)`").FindAllStringSubmatch(text, -1) {
			subjects += fmt.Sprintf("%q\n", strings.ReplaceAll(subject[1], "BUCKET", "tenants"))
		}
		return "publish: [\n" + subjects
	}
	worker, commands, _ := strings.Cut(conf, "COMMANDS")
	r := newRigWithFile(t, strings.Replace(worker, "publish: [", grant(reading), 1)+"COMMANDS"+strings.Replace(commands, "publish: [", grant(reading+writing), 1)+`
no_auth_user: admin
authorization { users: [
  { user: admin, password: p }
  { user: worker, password: p, permissions: $WORKER }
  { user: commands, password: p, permissions: $COMMANDS }
] }`)
	file := func(user string) string {
		return r.file(fmt.Sprintf("user = %q\npassword = 'p'\n", user) + routeOn("r", perKey, fromTenants, ownToken))
	}
	operator := newWorker(t, file("commands"))
	for _, key := range []string{"a", "b", "c"} {
		operator.run("lookup", "put", "r", key, `{"token":"t"}`)
	}
	operator.run("lookup", "delete", "r", "b")
	wantContains(t, operator.run("lookup", "list", "r"), "a\nc\n")
	newWorker(t, file("worker")).start()
	r.put("jobs.r.c", "")
	r.api.awaitTo("/r/c", 1)
}

func TestAMessageWithNoLookupKeyIsADeadLetterThoughItsResultNeedsTheEntry(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	w := r.start(routeOn("r", perKey, `lookup = { bucket = "tenants", key = "{header.Tenant}" }`, `sink.results = "done.{lookup.inbox}"`))
	w.run("lookup", "put", "r", "acme", `{"inbox":"a"}`)
	r.put("jobs.r.a", "no tenant")
	r.awaitLetters(1, "bad_message")
	r.put("jobs.r.a", "sound", "Tenant", "acme")
	w.awaitOutcomes(1, 0, 1)
	r.awaitAcked()
}
