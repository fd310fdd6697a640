package shaper

import (
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/message"
)

// resultReader is a Reader that wants to know what became of its messages.
type resultReader interface {
	// Results is called from one goroutine at a time, before the messages are settled. It may block,
	// which holds the route back. It must not keep the slice or the Messages.
	Results(results []message.Result)
}

// wantsResults reports whether outcomes and answers go anywhere: to a subject, or to the route's Reader.
func (r *runner) wantsResults() bool {
	_, wants := r.reader.(resultReader)
	return wants || r.plan.results != nil
}

// tellReader gives the outcomes of ended messages to the route's Reader, if it wants them.
func (r *runner) tellReader(ended []*schedule.Item) {
	reader, wants := r.reader.(resultReader)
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
			results[i].Status, results[i].Body = it.Answer.Status, it.Answer.Body
		}
	}
	reader.Results(results)
}
