package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// replaceStream deletes JOBS and creates it again.
func (r *rig) replaceStream(retention jetstream.RetentionPolicy) {
	r.t.Helper()
	must(r.t, r.js.DeleteStream(r.t.Context(), "JOBS"))
	_, err := r.js.CreateStream(r.t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, Retention: retention})
	must(r.t, err)
}

func TestStreamsThatDeleteWhatIsAckedEndEmpty(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, retention := range []jetstream.RetentionPolicy{jetstream.WorkQueuePolicy, jetstream.InterestPolicy} {
		t.Run(retention.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.replaceStream(retention)
			w := r.start(routeOn("r", limits("leaky_bucket 1/h "+perKey)) + routeOn("s"))
			r.parkAll(w)
			r.publish("jobs.s.a", 5)
			w.stop()
			r.publish("jobs.s.b", 5)
			w.start().run("rate", "set", "r", "20000/s")
			natstest.Until(t, "the stream is empty", func() bool { return r.held("JOBS").Msgs == 0 })
			wantEachOnce(t, r.api.settleAt("/", overWindow+11), overWindow+11)
			w.awaitMetric(0, "shaper_lost_messages_total")
		})
	}
}

func TestWhatRetentionRemovesIsCounted(t *testing.T) {
	t.Parallel()
	for name, running := range map[string]bool{"running": true, "stopped": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			_, err := r.js.UpdateStream(t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, MaxMsgs: 100})
			must(t, err)
			w := r.start(strings.Replace(routeOn("r", limits("leaky_bucket 1/h")), "jobs.r.>", "jobs.>", 1))
			w.awaitLog("max_msgs", 1)
			if !running {
				w.stop()
			}
			r.flood(1000, "jobs.r.a")
			if !running {
				w.start()
			}
			w.run("rate", "set", "r", "5000/s")
			r.awaitAcked()
			w.until("each message is delivered or counted", func() bool {
				return len(r.api.Calls())+int(w.metric("shaper_lost_messages_total")) == 1000
			})
			if len(r.api.Calls()) == 1000 {
				t.Error("retention removed nothing")
			}
		})
	}
}

func TestNamespacesShareNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.api.answerByTry(func(call, int) int { return 400 })
	blue := r.start("namespace = 'blue'" + routeOn("r", limits("sliding_window 3/day")))
	r.start("namespace = 'green'" + routeOn("r", limits("sliding_window 3/day")))
	blue.run("pause", "r")
	r.publish("jobs.r.a", 5)
	r.api.settleAt("/", 3)
	blue.run("resume", "r")
	r.api.settleAt("/", 6)
	natstest.Until(t, "three letters each", func() bool { return r.held("BLUE_DEAD").Msgs == 3 && r.held("GREEN_DEAD").Msgs == 3 })
	for info := range r.js.ListStreams(t.Context()).Info() {
		if names := fmt.Sprint(info.Config.Name, info.Config.Subjects); strings.Contains(strings.ToLower(names), "shaper") {
			t.Errorf("%s is outside both namespaces", names)
		}
	}
}

func TestRecreatedStreamGivesNewIdempotencyKeys(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start(routeOn("r", limits("sliding_window 100/day overflow = 'drop'")))
	r.publish("jobs.r.old", 5)
	r.awaitAcked()
	r.replaceStream(jetstream.LimitsPolicy)
	r.publish("jobs.r.new", 5)
	wantStableKeys(t, r.api.settleAt("/", 10))
}

func TestSubjectAddedOnAWorkQueueBringsItsBacklog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.replaceStream(jetstream.WorkQueuePolicy)
	r.flood(10, "jobs.r.b", "jobs.r.a")
	w := r.start(strings.Replace(routeOn("r"), "jobs.r.>", "jobs.r.a", 1))
	w.awaitOutcomes(10, 0, 0)
	r.reload(w, routeOn("r"))
	wantEachOnce(t, r.api.settleAt("/", 20), 20)
}
