//go:build linux

package fault

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"sync"
	"time"
)

// callersRoute is the one route whose source is http. Its requests are numbered as messages are, but
// no stream has them, and a request whose worker fails is not sent again.
const callersRoute = "callers"

// callEachWorker makes some requests each tick, to the workers in turn, whether or not they are up.
func callEachWorker(perTick int) traffic {
	return func(ctx context.Context, p *publisher, route string) {
		var requests sync.WaitGroup
		defer requests.Wait()
		client := &http.Client{Timeout: 3 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
		for turn := 0; ctx.Err() == nil; time.Sleep(tick) {
			turn++
			url := "http://" + p.listeners[turn%len(p.listeners)] + "/" + route + "/all"
			for range perTick {
				_, body := p.offer(route, "all")
				requests.Go(func() {
					request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
					request.Header.Set("Idempotency-Key", "caller-"+string(body))
					if answer, err := client.Do(request); err == nil {
						_, _ = io.Copy(io.Discard, answer.Body)
						_ = answer.Body.Close()
					}
				})
			}
		}
	}
}

// calledOnce requires that no request leads to two calls, whatever fails. It also requires that a worker
// which does not hold the route makes calls: at some time, one worker's calls must lie close around another's.
func calledOnce(c *checker, _ []message) {
	lastBy, previous, interleaved := map[string]time.Duration{}, "", false
	for _, call := range c.Calls {
		if c.Offered[call.ID].Route != callersRoute {
			continue
		}
		if first := c.firstCall[call.ID]; first != call {
			c.violate("repeat", "the caller's %+v repeats %+v", call, first)
		}
		last, called := lastBy[call.Worker]
		interleaved = interleaved || called && previous != call.Worker && call.At-last < time.Second
		lastBy[call.Worker], previous = call.At, call.Worker
	}
	if !interleaved {
		c.violate("idle", "only the holder of the route made calls for callers")
	}
}
