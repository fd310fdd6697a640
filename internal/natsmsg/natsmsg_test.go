package natsmsg_test

import (
	"errors"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/message"
)

func TestHeadersSurviveAServerAndAreRestored(t *testing.T) {
	t.Parallel()
	nc, _ := natstest.Start(t).Connect()
	sub, _ := nc.SubscribeSync("out")
	m := &message.Message{Header: map[string][]string{
		"Trace": {"a", "b"}, "Nats-Rollup": {"all"}, "nats-msg-id": {"1"}, "Status": {"503"}, "Shaper-Reason": {"mine"},
		"Two words é": {"x"}, "Shaper-Original-Status": {"earlier"},
	}}
	header := natsmsg.Header(m, "Shaper-Reason")
	if header.Get("Trace") != "a" || header.Get("Shaper-Original-Nats_Rollup") != "all" {
		t.Errorf("header %v", header)
	}
	const key = " a\r\n\xff% é "
	header.Set("Shaper-Reason", natsmsg.Escape(key))
	header.Set("Nats-Msg-Id", "ours")

	body := make([]byte, int(nc.MaxPayload())-natsmsg.Size(header, nil)+1)
	if err := nc.PublishMsg(&nats.Msg{Subject: "out", Header: header, Data: body}); !errors.Is(err, nats.ErrMaxPayload) {
		t.Errorf("one byte over: %v", err)
	}
	if err := nc.PublishMsg(&nats.Msg{Subject: "out", Header: header, Data: body[1:]}); err != nil {
		t.Fatal(err)
	}
	got, err := sub.NextMsg(natstest.Timeout)
	if err != nil {
		t.Fatal(err)
	}
	if restored := natsmsg.Restore(got.Header, "Shaper-Reason"); !reflect.DeepEqual(restored, m.Header) {
		t.Errorf("restored %v", restored)
	}
	if value := natsmsg.Unescape(got.Header.Get("Shaper-Reason")); value != key {
		t.Errorf("value %q", value)
	}
}

func TestNoHeadersStayNone(t *testing.T) {
	t.Parallel()
	if len(natsmsg.Reuse(nats.Header{"Earlier": {"1"}}, &message.Message{})) > 0 || natsmsg.Restore(nats.Header{"Nats-Msg-Id": {"1"}}) != nil {
		t.Error("a header out of nothing")
	}
}

func TestManyHeadersDoNotGrowTheSpare(t *testing.T) {
	t.Parallel()
	m, spare := &message.Message{Header: map[string][]string{}}, nats.Header{}
	for i := range 1000 {
		m.Header["H"+strconv.Itoa(i)] = []string{"v"}
	}
	if header := natsmsg.Reuse(spare, m); len(header) != 1000 || len(spare) > 0 {
		t.Errorf("%d headers, and %d in the spare", len(header), len(spare))
	}
}

func FuzzReversible(f *testing.F) {
	for _, text := range []string{"", "Nats-Msg-Id", "Nats_A B", "NATS-_%", "description", "Shaper-Original-Nats_X", " \xff\t"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		value := natsmsg.Escape(text)
		if natsmsg.Unescape(value) != text || strings.ContainsAny(value, "\r\n\x00") || strings.TrimSpace(value) != value {
			t.Errorf("value %q", value)
		}
		m := &message.Message{Header: map[string][]string{text: {"v"}}}
		header := natsmsg.Header(m)
		for name := range header {
			if lower := strings.ToLower(name); !natsmsg.ValidName(name) || strings.HasPrefix(lower, "nats-") || lower == "status" {
				t.Errorf("name %q", name)
			}
		}
		if restored := natsmsg.Restore(header); !reflect.DeepEqual(restored, m.Header) {
			t.Errorf("restored %q", restored)
		}
	})
}
