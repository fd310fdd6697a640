package support

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/shaper"
)

// The server counts a repeated reply subject against a worker's allow_responses, and then refuses its last answer.
func TestASlowWorkerIsAskedAgainUnderAnotherReplySubject(t *testing.T) {
	// With no JetStream there are no leases to say that nobody runs the route.
	nc, js := natstest.Start(t, func(o *server.Options) { o.JetStream = false }).Connect()
	desk := Desk{Space: store.NewSpace(js, "", 0)}
	var first *nats.Msg
	_, err := nc.Subscribe(desk.Space.Subject("status"), func(m *nats.Msg) {
		if first == nil {
			first = m
			return
		}
		if m.Reply == first.Reply {
			t.Errorf("both questions have the reply subject %s", m.Reply)
		}
		_ = first.RespondMsg(&nats.Msg{Header: m.Header, Data: []byte(`{"total":7}`)})
	})
	natstest.Must(t, err)
	a, err := desk.ask(t.Context(), shaper.Route{Name: "r"}, inquiry.Question{})
	if err != nil || a == nil || a.Total != 7 {
		t.Errorf("the late answer to the first question gave %+v, %v", a, err)
	}
}
