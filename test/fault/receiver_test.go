//go:build linux

package fault

import (
	"cmp"
	"hash/crc32"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/shaper/shaper/internal/testkit"
)

// receiver is the API that every route calls. It keeps only what the checker needs of each call.
type receiver struct {
	url   string
	clock clock

	mu          sync.Mutex
	calls       []call
	refused     map[int]bool
	last        map[string]call // by route, and by line
	hangingLine string
}

func startReceiver(t *testing.T, clock clock) *receiver {
	api := testkit.StartReceiver(t)
	r := &receiver{url: api.URL, clock: clock, refused: map[int]bool{}, last: map[string]call{}}
	api.StopRecording()
	api.Answer(r.answer)
	return r
}

func (r *receiver) answer(w http.ResponseWriter, request testkit.Call) {
	index, hangs, failed := r.record(request)
	if hangs {
		<-request.Done
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls[index].HungUntil = r.clock.now()
	}
	if failed {
		w.WriteHeader(http.StatusInternalServerError)
	}
}

// record fails the first call of one message in fifty, so that retries are under test too.
func (r *receiver) record(request testkit.Call) (index int, hangs, failed bool) {
	id, _ := strconv.Atoi(request.Body) // Any other body counts as message 0, which was never published.
	route, key, _ := strings.Cut(request.Path[1:], "/")
	line := route + "." + key
	r.mu.Lock()
	defer r.mu.Unlock()
	hangs = line == r.hangingLine
	failed = hangs || crc32.ChecksumIEEE([]byte(request.Body))%50 == 0 && !r.refused[id]
	if failed {
		r.refused[id] = true
	}
	c := call{At: r.clock.at(request.At), ID: id, Worker: request.Header.Get("Worker"), IdempotencyKey: request.IdempotencyKey(), Failed: failed}
	r.calls, r.last[route], r.last[line] = append(r.calls, c), c, c
	return len(r.calls) - 1, hangs, failed
}

// setHangingLine names the line whose new calls get no answer. The empty string names none.
func (r *receiver) setHangingLine(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hangingLine = line
}

func (r *receiver) lastCall(routeOrLine string) call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last[routeOrLine]
}

// allCalls returns the calls in the order of their arrival.
func (r *receiver) allCalls() []call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.SortedStableFunc(slices.Values(r.calls), func(a, b call) int { return cmp.Compare(a.At, b.At) })
}
