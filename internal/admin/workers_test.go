package admin_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/daemon"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

const workersFile = `
nats.url = "%s"
admin.listen = "%s"
shutdown.timeout = "1s"

[[route]]
name = "webhooks"
source = { stream = "JOBS", subjects = ["webhooks.*"] }
sink = { type = "http", url = "%[3]s/{subject.2}" }
limit = [
  { name = "tenant", algorithm = "leaky_bucket", rate = "5/s", key = "{subject.2}" },
  { name = "daily", algorithm = "fixed_window", rate = "5000/day", key = "{subject.2}" },
]

[[route]]
name = "reminders"
not_before = "1h"
source = { stream = "JOBS", subjects = ["reminders.*"] }
sink = { type = "http", url = "%[3]s/reminders" }
`

// private is in every message's body and in one of its headers, and must never be on the page.
const private = "p-r-i-v-a-t-e"

// startWorker runs a real worker, and returns its dashboard's URL and its file.
func startWorker(t *testing.T, servers []*natstest.Server, receiver string) (url, file string) {
	t.Helper()
	var urls []string
	for _, server := range servers {
		urls = append(urls, server.ClientURL())
	}
	file = filepath.Join(t.TempDir(), "shaper.toml")
	text := fmt.Sprintf(workersFile, strings.Join(urls, ","), testkit.Loopback(testkit.Port(t)), receiver)
	natstest.Must(t, os.WriteFile(file, []byte(text), 0o600))
	d, err := daemon.New(file, io.Discard)
	natstest.Must(t, err)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = d.Run(ctx, nil) }) // How it stops is tested elsewhere.
	t.Cleanup(func() {
		stop()
		running.Wait()
	})
	natstest.Until(t, "the worker", func() bool { return d.Ready() == nil })
	return d.AdminURL(), file
}

func testRealWorkers(t *testing.T, b *browser) {
	servers := natstest.StartCluster(t)
	_, js := servers[0].Connect()
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"webhooks.*", "reminders.*"}, Replicas: 3})
	natstest.Must(t, err)
	receiver := testkit.StartReceiver(t)
	receiver.Answer(func(w http.ResponseWriter, c testkit.Call) {
		switch {
		case strings.HasSuffix(c.Path, "down"):
			http.Error(w, "cannot take "+c.Body, http.StatusServiceUnavailable)
		case strings.HasSuffix(c.Path, "picky"):
			http.Error(w, "cannot take "+c.Body, http.StatusBadRequest)
		}
	})
	url, _ := startWorker(t, servers, receiver.URL)
	_, otherFile := startWorker(t, servers, receiver.URL)
	for subject, n := range map[string]int{"webhooks.acme": 1000, "webhooks.down": 8, "webhooks.picky": 3, "reminders.a": 4} {
		for i := range n {
			_, err := js.PublishMsgAsync(&nats.Msg{Subject: subject, Data: []byte(private), Header: nats.Header{
				"Note": {private}, jetstream.MsgIDHeader: {fmt.Sprint(subject, "-", i)},
			}})
			natstest.Must(t, err)
		}
	}
	<-js.PublishAsyncComplete()
	visit := func(name, address string, parts ...string) {
		t.Helper()
		b.eval(fmt.Sprintf("location.hash = %q", "#/"+address))
		b.await("#view", parts...)
		wantNone(t, b.await("body"), private)
		b.look(name)
	}

	b.open(url, desktop)
	visit("route", "route/webhooks", "down outage", "HTTP 503", "acme", "rejected 3")
	visit("scheduled", "route/reminders", "scheduled", "Not yet due 4")
	visit("dead-letters", "dead-letters", "rejected HTTP 400 Bad Request 3", "shaper dlq replay --route=webhooks --reason=rejected --detail='HTTP 400 Bad Request'")

	visit("key", "key/webhooks/acme", "of 5,000", "webhooks.acme-", "waiting", "delivered", "calls: 200", "shaper pause webhooks --key=acme")
	visit("trace", "search/webhooks.picky-1", "dead lettered", "Call: 400", "rejected")
	visit("trace-scheduled", "search/reminders.a-2", "waiting", "Due", "shaper purge reminders --id=reminders.a-2")
	for _, path := range []string{"status", "dead-letters", "trace?id=webhooks.down-0", "key?route=webhooks&key=down", "queue?route=webhooks&key=down", "history?route=webhooks&key=picky"} {
		answer := b.eval(fmt.Sprintf(`fetch("api/%s").then(async (r) => r.status + await r.text())`, path))
		wantAll(t, answer, "200{")
		wantNone(t, answer, private)
	}

	// From a search to a key's page by keyboard alone, on a phone.
	b.open(url, phone)
	b.tabTo("#query")
	b.call("Input.insertText", params{"text": " down "}, nil)
	b.press("Enter")
	b.await("#view", "No message with this ID was found", "webhooks 8")
	b.look("search-phone")
	b.tabTo(`#view a[href^="#/key"]`)
	b.press("Enter")
	b.await("#view", "down a key of webhooks", "HTTP 503", "webhooks.down-")
	b.look("key-phone")

	// A file that the other worker refuses shows here too.
	natstest.Must(t, os.WriteFile(otherFile, []byte("[[route]]\nnam = 1\n"), 0o600))
	visit("refused", "attention", "refused its file", "shaper check", `Key "down"`)

	// With the leader gone, the others elect a new one, and the page finds its figures again.
	for i, server := range servers {
		if server.JetStreamIsLeader() {
			servers[0], servers[i] = servers[i], servers[0]
		}
	}
	servers[0].Stop()
	calls := len(receiver.Calls())
	natstest.Until(t, "calls after the failover", func() bool { return len(receiver.Calls()) > calls+10 })
	b.open(url+"/#/route/webhooks", desktop)
	b.await("#view", "acme", "rejected 3")
	natstest.Until(t, "history from before the page was opened", func() bool {
		return b.eval(`[...document.querySelectorAll(".line.backlog")].map((p) => p.getAttribute("d")).join().split("L").length > 2`) == "true"
	})

	// With no server, what only NATS knows is unknown, and not zero.
	servers[1].Stop()
	servers[2].Stop()
	b.await("#summary", "Dead letters unknown")
	b.await("#view", "Drains in unknown", "Unknown, since NATS did not say")
	b.look("no-nats")
}
