package config

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/sinks"
)

func firstSink(file *File) sinks.HTTP { return file.Worker.Routes[0].Sink.(sinks.HTTP) }

func TestValuesStayPlainText(t *testing.T) {
	const value = `{subject} }} ${OTHER} " # \`
	t.Setenv("VALUE", value)
	t.Setenv("EMPTY", "")
	sink := firstSink(load(t, edit(t, timeout, `headers.A = "${VALUE}|{subject}|${EMPTY:-d}|${EMPTY}|$${size}"`), NeedAll))
	header, err := template.Parse(sink.Headers["A"], template.Header)
	if err != nil {
		t.Fatal(err)
	}
	got, _ := header.Render(&message.Message{Subject: "s", Body: []byte("abc")})
	equal(t, "header", got, value+"|s|d||$3")
}

func TestURLFromVariables(t *testing.T) {
	t.Setenv("WHOLE", "https://hooks.example.com/T0/hush?x=1&y=2")
	t.Setenv("HOST", "hush.example.com")
	t.Setenv("PORT", "8443")
	for written, want := range map[string]string{
		"${WHOLE}":                      "https://hooks.example.com/T0/hush?x=1&y=2",
		"https://${HOST}:${PORT}/{key}": "https://hush.example.com:8443/{key}",
		"https://{key}.${HOST}/":        "https://{key}.hush.example.com/",
		"https://me:${HOST}@a.example/": "https://me:hush.example.com@a.example/",
	} {
		text := edit(t, "https://api.example.com/v1", written)
		file := load(t, text, NeedAll)
		equal(t, written, firstSink(file).URL, want)
		equal(t, "the sink's secrets", firstSink(file).Secrets, file.Secrets)
		if shown := fmt.Sprint(file.Summaries); strings.Contains(shown, "hush") || !strings.Contains(fmt.Sprint(file.Secrets), "hush") {
			t.Errorf("%s: the summary is %s, and the secrets are %q", written, shown, file.Secrets)
		}
		load(t, strings.ReplaceAll(text, "${", "${NO_"), NeedNothing)
	}
}

func TestErrorsHoldNoSecret(t *testing.T) {
	t.Setenv("SECRET", "hush\n%zz")
	t.Setenv("WORD", "hush")
	for _, c := range []change{
		{old: "https://api.example.com/v1", new: "${SECRET}"},
		{old: "/v1", new: "/${SECRET}"},
		{old: "/v1", new: "/{${WORD}}"},
		{old: timeout, new: "headers.A = '${SECRET}'"},
		{old: timeout, new: "headers = 'hush'"},
		{old: timeout, new: "headers.A = hush"},
		{old: timeout, new: "oauth2 = { token_url = '${SECRET}', client_id = 'a', client_secret = 'b' }"},
		{old: timeout, new: "basic_auth.user = 'a:${WORD}'"},
		{old: top, new: "nats.url = 'nats://a:${SECRET}@b'\n" + top},
	} {
		if got := fmt.Sprint(problems(t, edit(t, c.old, c.new), NeedAll)); strings.Contains(got, "hush") {
			t.Errorf("%s: %s", c.new, got)
		}
	}
}

func TestUnsetIsAnErrorOnlyWhereNeeded(t *testing.T) {
	t.Parallel()
	text := "nats.url = '${NO_URL}'\n" + edit(t, "10/s", "${NO_RATE}", timeout, "headers.A = '${NO_TOKEN}'\ntls_ca = 'no.pem'")
	for need, want := range map[Need][]int{NeedAll: {1, 8, 13, 14}, NeedServer: {1}, NeedLimits: {8}, NeedServer | NeedLimits: {1, 8}} {
		var lines []int
		for _, p := range problems(t, text, need) {
			lines = append(lines, p.Line)
		}
		equal(t, fmt.Sprint("need ", need), lines, want)
	}
	file := load(t, text, NeedNothing)
	equal(t, "skipped", file.Skipped, []string{"${NO_RATE}", "${NO_TOKEN}", "${NO_URL}", "no.pem"})
	equal(t, "embedded", file.UsesEmbedded(), false)
	equal(t, "rate", file.Summaries[0].Limits[0].Rate, "${NO_RATE}")
	equal(t, "a mistake beside an unset name", len(problems(t, edit(t, "/v1", "/${NO_TOKEN}/{subjet}"), NeedNothing)), 1)
	equal(t, "routes", load(t, "[nats]\nurl = 'a'", NeedServer).Worker.Routes, nil)
}

func TestVariablesAroundTheFile(t *testing.T) {
	t.Setenv("NATS_URL", "nats://me:hush@cli:4222")
	t.Setenv("NATS_USER", "cli")
	t.Setenv("NATS_PASSWORD", "${plain}")
	t.Setenv("SHAPER_ADMIN_LISTEN", ":9000")
	t.Setenv("SHAPER_NATS_REPLICAS", "3")
	t.Setenv("SHAPER_DEAD_LETTER_MAX_BYTES", "2MB")
	t.Setenv("SHAPER_LOG_LEVEL", "")
	text := "nats.user = 'file'\nadmin.listen = '${NOT_SET}'\nlog.level = 'debug'\n" + small
	file := load(t, text, NeedAll)
	equal(t, "nats", file.NATS, NATS{URL: "nats://me:hush@cli:4222", User: "file", Password: "${plain}"})
	equal(t, "secrets", file.Secrets, []string{"${plain}", "hush"})
	equal(t, "the rest", fmt.Sprintln(file.Admin.Listen, file.Worker.Replicas, file.Worker.DeadLetterMaxBytes, file.Log.Level), ":9000 3 2000000 debug\n")

	t.Setenv("SHAPER_NATS_URL", "nats://mine")
	equal(t, "url", load(t, text, NeedAll).NATS.URL, "nats://mine")
	t.Setenv("SHAPER_SHUTDOWN_TIMEOUT", "30")
	if got := problems(t, text, NeedAll); len(got) != 1 || !strings.Contains(got[0].Cause, "SHAPER_SHUTDOWN_TIMEOUT") {
		t.Errorf("the error does not name the variable: %v", got)
	}
}

func newCertificate(t *testing.T) string {
	t.Helper()
	public, private, _ := ed25519.GenerateKey(nil)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestOnlyTheRouteWhoseFileChangedDiffers(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	token, ca := filepath.Join(dir, "token"), write(t, filepath.Join(dir, "ca.pem"), newCertificate(t))
	path := write(t, filepath.Join(dir, "my.toml"),
		edit(t, timeout, "headers.A = 'Bearer ${file:token}'")+edit(t, `"api"`, `"other"`, timeout, "tls_ca = 'ca.pem'"))
	_, err := Load(path, Options{})
	if bad, ok := errors.AsType[*Error](err); !ok || !reflect.DeepEqual(bad.Files, []string{ca, token}) {
		t.Fatalf("with no token, got %#v", err)
	}

	var last *File
	changed := func() (differ [2]bool) {
		file, err := Load(path, Options{})
		if err != nil {
			t.Fatal(err)
		}
		for i := range differ {
			differ[i] = last != nil && !reflect.DeepEqual(file.Worker.Routes[i], last.Worker.Routes[i])
		}
		last = file
		return differ
	}
	write(t, token, "first\r\n")
	changed()
	equal(t, "header", firstSink(last).Headers["A"], "Bearer first")
	equal(t, "files", last.Files, []string{ca, token})
	equal(t, "nothing new", changed(), [2]bool{})
	write(t, token, "second\n")
	equal(t, "a new token", changed(), [2]bool{true, false})
	write(t, ca, newCertificate(t))
	equal(t, "a new certificate", changed(), [2]bool{false, true})
}

func TestBodyValuesAreNoCredentials(t *testing.T) {
	t.Setenv("MODEL", "model-name")
	t.Setenv("TOKEN", "hush")
	for _, body := range []string{"form", "json"} {
		sink := firstSink(load(t, edit(t, timeout, "headers.A = '${TOKEN}'\n"+body+" = { a = '${MODEL}', b = '${TOKEN}' }"), NeedAll))
		equal(t, "secrets", sink.Secrets, []string{"hush"})
		equal(t, "private", sink.Private, []string{"hush", "model-name"})
	}
}

func TestEmbeddedVariablesDrawNoWarning(t *testing.T) {
	t.Setenv("SHAPER_EMBEDDED_DATA_DIR", "data")
	equal(t, "warnings", len(load(t, edit(t, top, "nats.url = 'a'\n"+top), NeedAll).Warnings), 0)
}
