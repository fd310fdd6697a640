package test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

func TestAnswersCorrectTheCostAndADebtOutlastsARestart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		switch c.Path {
		case "/r/less":
			fmt.Fprint(w, `{"usage":{"total":20}}`)
		case "/r/more":
			fmt.Fprint(w, `{"usage":{"total":70}}`)
		case "/r/stream":
			// The figure that counts lies beyond what is kept of a body.
			fmt.Fprint(w, strings.Repeat("data: {\"usage\":{\"total\":1}}\n\n", 100_000), "data: {\"usage\":{\"total\":30}}\n\n")
		}
	})
	route := routeOn("r", limits(`sliding_window 100/day `+perKey+`, cost = "{json.n}*2 + 10", actual_cost = "{answer.usage.total}"`), "sink.concurrency_per_key = 1")
	w := r.start(route)
	// Each message is estimated at 40, and needs that much to be left.
	calls := map[string]int{"less": 4, "more": 1, "stream": 3, "silent": 2}
	for key := range calls {
		for range 6 {
			r.put("jobs.r."+key, `{"n":15}`)
		}
	}
	w.awaitDelivered(10)
	w.stop()
	r.start(route)
	for key, n := range calls {
		r.api.settleAt("/r/"+key, n)
	}
}

func TestACostIsReadFromAnAnswerThatQuotesASecret(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.Answer(func(w http.ResponseWriter, _ call) { fmt.Fprint(w, `{"account":12345678,"used":1}`) })
	w := r.start(routeOn("r", limits(`sliding_window 100/day cost = 60, actual_cost = "{answer.used}"`), `sink.basic_auth = { user = "u", password = "12345678" }`))
	r.publish("jobs.r.a", 3)
	w.awaitDelivered(3)
}
