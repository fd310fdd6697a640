package demo

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/internal/timer"
)

//go:embed watch.toml
var watchRoutes string

const watching = `A worker is shaping made-up traffic on three routes: sms, webhooks and llm.

  Dashboard   %s

Try these in another terminal:

  shaper status -c %[2]s --watch
  shaper dlq list -c %[2]s
  shaper rate set sms 10/s --limit carrier --for 30s -c %[2]s

Ctrl-C stops it, and removes all that it made.
`

// flow is traffic to one route.
type flow struct {
	route   string
	tenants []string
	// perSecond is the mean rate, which rises and falls by a third.
	perSecond float64
	// Every so often, the first tenant publishes a burst, and the next two smaller ones.
	burst int
	every time.Duration
}

var flows = []flow{
	{"sms", []string{"acme", "globex", "initech", "umbrella", "hooli"}, 22, 190, 29 * time.Second},
	{"webhooks", []string{"globex", "acme", "hooli", "initech", "stark", "wayne", "tyrell", "wonka"}, 32, 280, 23 * time.Second},
	{"llm", []string{"support", "search", "reports"}, 6, 40, 37 * time.Second},
}

// Watch keeps varied traffic flowing through a worker until ctx ends.
func Watch(ctx context.Context, out, logTo io.Writer) error {
	err := withSandbox(ctx, watchRoutes, unreliableAPI(time.Now()), logTo, func(ctx context.Context, s sandbox) error {
		if _, err := fmt.Fprintf(out, watching, term.StyleFor(out).Bold(s.dashboard), s.file); err != nil {
			return err
		}
		const tick = 50 * time.Millisecond
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for since := time.Duration(0); ctx.Err() == nil; since += tick {
			for _, f := range flows {
				f.publish(s.space.Conn(), since, tick)
			}
			<-ticker.C
		}
		return nil
	})
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// publish sends what is due in one tick. Tenants earlier in the list get more messages.
func (f flow) publish(nc *nats.Conn, since, tick time.Duration) {
	send := func(tenant string) {
		// This fails only while the connection is away, when made-up traffic is no loss.
		_ = nc.Publish(f.route+"."+tenant, fmt.Appendf(nil, `{"tenant":%q,"order":%d}`, tenant, rand.IntN(1e6)))
	}
	swell := 1 + math.Sin(2*math.Pi*since.Seconds()/(2*f.every.Seconds()))/3
	for range int(f.perSecond*swell*tick.Seconds() + rand.Float64()) {
		send(f.tenants[int(math.Pow(rand.Float64(), 1.3)*float64(len(f.tenants)))])
	}
	if since%f.every == f.every/10 {
		for i, tenant := range f.tenants[:3] {
			for range f.burst / (1 + 3*i) {
				send(tenant)
			}
		}
	}
}

// unreliableAPI takes its time, rejects a few texts, fails a few webhooks, and now and then throttles.
func unreliableAPI(start time.Time) http.Handler {
	answer := func(takes time.Duration, chance float64, status int, why string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if timer.Sleep(r.Context(), takes/2+rand.N(takes)) && rand.Float64() < chance {
				http.Error(w, why, status)
			}
		}
	}
	mux := http.NewServeMux()
	mux.Handle("/sms", answer(40*time.Millisecond, 0.01, http.StatusBadRequest, "not a mobile number"))
	mux.Handle("/webhooks", answer(80*time.Millisecond, 0.01, http.StatusBadGateway, "the tenant's server did not answer"))
	mux.HandleFunc("/llm", func(w http.ResponseWriter, r *http.Request) {
		const cycle, busy = 30 * time.Second, 6 * time.Second
		if left := cycle - time.Since(start)%cycle; left < busy {
			w.Header().Set("Retry-After", fmt.Sprint(math.Ceil(left.Seconds())))
			http.Error(w, "over capacity", http.StatusTooManyRequests)
			return
		}
		timer.Sleep(r.Context(), 300*time.Millisecond+rand.N(time.Second))
	})
	return mux
}
