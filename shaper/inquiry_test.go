package shaper

import (
	"context"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/inquiry"
	"github.com/shaper/shaper/internal/stored"
)

func TestARouteAnswersQuestionsOnlyWhileItRuns(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.in.publish("a", 20)
		r.start(0, r.route(leaky("1/s", "")))
		time.Sleep(time.Second)
		running := r.worker.runnerOf("api")
		r.worker.mu.Lock()
		starting := newRunner(r.worker, &managedRoute{}, r.worker.plans[0])
		r.worker.mu.Unlock()
		answers := func(run *runner) (count int) {
			for _, q := range []inquiry.Question{
				{}, {Sync: true}, {Limit: 5}, {Selection: inquiry.Selection{Key: new([]byte("a"))}}, {Selection: inquiry.Selection{Identity: &stored.Identity{}}},
			} {
				ctx, cancel := context.WithTimeout(t.Context(), 100*ms)
				if run.answerQuestion(ctx, q, 1<<20) != nil {
					count++
				}
				cancel()
			}
			return count
		}
		want(t, "answers while it starts", answers(starting), 0)
		want(t, "answers while it runs", answers(running), 5)
		r.stop()
		want(t, "answers once it has stopped", answers(running), 0)
	})
}
