package shaper

import (
	"context"
	"errors"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// resultReader is a Reader that wants to know what became of its messages.
type resultReader interface {
	// Results is called from one goroutine at a time, before the messages are settled. It may block,
	// which holds the route back. It must not keep the slice or the Messages.
	Results(results []message.Result)
}

// tellReader gives the outcomes of ended messages to their Reader, if it wants them.
func tellReader(from Reader, ended []*schedule.Item) {
	reader, wants := from.(resultReader)
	if !wants {
		return
	}
	results := make([]message.Result, len(ended))
	for i, it := range ended {
		results[i] = message.Result{Message: &it.Message, Outcome: outcomeOf(it)}
		if it.Disposition != nil {
			results[i].Reason, results[i].Detail = it.Disposition.Reason, it.Disposition.Detail
		}
		if it.Answer != nil {
			results[i].Status, results[i].Body, results[i].Truncated = it.Answer.Status, it.Answer.Body, it.Answer.Truncated
		}
	}
	reader.Results(results)
}

// publishResults publishes the outcomes of ended messages, if the plan has a subject for results.
func publishResults(ctx context.Context, s *stores, p *plan, ended []*schedule.Item) (err error) {
	if p.results == nil {
		return nil
	}
	var msgs []*nats.Msg
	for _, it := range ended {
		subject, bad := p.results.Render(&it.Message)
		if bad != nil {
			err = bad
			continue
		}
		m := resultMsg(it)
		m.Subject = subject
		msgs = append(msgs, m)
	}
	return errors.Join(err, s.publish(ctx, msgs))
}

func resultMsg(it *schedule.Item) *nats.Msg {
	const id, outcome, status, reason = "Shaper-Id", "Shaper-Outcome", "Shaper-Status", "Shaper-Reason"
	m := &nats.Msg{Header: natsmsg.Header(&it.Message, id, outcome, status, reason)}
	m.Header.Set(jetstream.MsgIDHeader, "result-"+it.Instance())
	m.Header.Set(id, it.ID())
	m.Header.Set(outcome, outcomeOf(it))
	if it.Disposition != nil {
		m.Header.Set(reason, string(it.Disposition.Reason))
	}
	if it.Answer != nil {
		m.Header.Set(status, strconv.Itoa(it.Answer.Status))
		m.Data = it.Answer.Body
		if it.Answer.Truncated {
			m.Header.Set("Shaper-Truncated", "true")
		}
	}
	return m
}

func outcomeOf(it *schedule.Item) string {
	switch {
	case it.Disposition == nil:
		return "delivered"
	case it.Disposition.Drop:
		return "dropped"
	}
	return "dead_lettered"
}
