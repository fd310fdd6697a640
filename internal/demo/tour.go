package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/internal/timer"
)

const (
	burst = 80
	// apiLimit is twice the rate of the limits: what a token bucket or a fixed window can let out in
	// one second.
	apiLimit = 40
	// tourTimeout leaves time to clean up within 30 s.
	tourTimeout = 26 * time.Second
)

// scenario is one way to send the burst.
type scenario struct {
	// name is the algorithm, and also the route, the last token of its subject and its API path.
	name string
	// limitKeys are the limit's other keys, as TOML. Without any, the burst goes straight to the API.
	limitKeys string
	about     string
}

var scenarios = []scenario{
	{"direct", "", "No shaper: all arrive at once, and the API refuses what is over its limit."},
	{"leaky_bucket", `rate = "20/s", capacity = 60`, "Evenly spaced. What the bucket cannot hold is kept as dead letters, to replay."},
	{"token_bucket", `rate = "20/s", burst = 20`, "A saved-up burst at once, and then the rate."},
	{"fixed_window", `rate = "20/s"`, "20 in each second of the clock, so two groups can come close together."},
	{"sliding_window", `rate = "20/s"`, "Never more than 20 in any one second."},
}

const tourRoute = `[[route]]
name = "%[1]s"
source = { stream = "DEMO", subjects = ["demo.%[1]s"] }
limit = [{ algorithm = "%[1]s", %[2]s }]
sink = { type = "http", url = "$API/%[1]s" }
`

const whatNext = `  shaper demo --watch           keep traffic flowing, with a live dashboard
  shaper init                   write shaper.toml, a file for your own traffic
  shaper simulate --burst 100   see what that file would do, offline
  shaper run                    run it
`

// Tour sends one burst to an API directly and then through each algorithm, and draws what arrives.
func Tour(ctx context.Context, out, logTo io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, tourTimeout)
	defer cancel()
	screen, style := term.NewScreen(out), term.StyleFor(out)
	screen.Print(fmt.Sprintf("A local API accepts %d calls in any second. A burst of %d messages is sent to it\n"+
		"directly, and then through NATS and a real worker with each algorithm in turn.\n"+
		"The bars are the calls that reach the API in each tenth of a second.\n\n", apiLimit, burst))

	var routes strings.Builder
	for _, a := range scenarios[1:] {
		fmt.Fprintf(&routes, tourRoute, a.name, a.limitKeys)
	}
	api := newLimitedAPI(apiLimit)
	err := withSandbox(ctx, routes.String(), api, logTo, func(ctx context.Context, s sandbox) error {
		for _, a := range scenarios {
			if err := a.run(ctx, s, api, screen, style); err != nil {
				return err
			}
		}
		return nil
	})
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded) && err != nil:
		return fmt.Errorf("the demo did not finish in %s: this machine may be too busy", tourTimeout)
	case err != nil:
		return err
	}
	screen.Print(style.Bold("Next") + style.Dim("  (in a clone, \"go install ./cmd/shaper\" gives you the command)") + "\n" + whatNext)
	return screen.Err()
}

// run sends the burst, and draws it until every message is accounted for.
func (a scenario) run(ctx context.Context, s sandbox, api *limitedAPI, screen *term.Screen, style term.Style) error {
	send := a.publish
	switch a.name {
	case "direct":
		send = a.call
	case "fixed_window":
		// Late in a second, the burst shows what sets this window apart from a sliding one.
		if !timer.Sleep(ctx, time.Until(time.Now().Add(400*time.Millisecond).Truncate(time.Second).Add(600*time.Millisecond))) {
			return ctx.Err()
		}
	}
	if err := send(ctx, s); err != nil {
		return err
	}
	for {
		letters, err := deadletter.Look(s.space).Counts(ctx)
		if err != nil {
			return err
		}
		seen, dead := api.seen("/"+a.name), int(letters[a.name])
		panel := a.draw(seen, dead, style)
		// The worker sends a refused message again. A direct call has no second try.
		if a.limitKeys == "" || len(seen.accepted)+dead >= burst {
			screen.Print(panel)
			return screen.Err()
		}
		screen.Show(panel)
		if !timer.Sleep(ctx, step/2) {
			return ctx.Err()
		}
	}
}

func (a scenario) publish(ctx context.Context, s sandbox) error {
	for range burst {
		if _, err := s.space.JS.PublishAsync("demo."+a.name, []byte("{}")); err != nil {
			return err
		}
	}
	select {
	case <-s.space.JS.PublishAsyncComplete():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (a scenario) call(ctx context.Context, s sandbox) error {
	for range burst {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.api+"/"+a.name, strings.NewReader("{}"))
		if err != nil {
			return err
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		_ = response.Body.Close()
	}
	return nil
}
