package sources

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

func TestScheduleIsNoJobButWhatItPublishesIs(t *testing.T) {
	t.Parallel()
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.InterestPolicy, jetstream.WorkQueuePolicy} {
		t.Run(retention.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.stream(jetstream.StreamConfig{Retention: retention, AllowMsgSchedules: true})
			p := r.open(jobs, nil)
			due := time.Now().Add(2 * time.Second).UTC().Format(time.RFC3339)
			header := nats.Header{scheduleHeader: {"@at " + due}, "Nats-Schedule-Target": {"jobs.a"}}
			must(r.js.PublishMsg(t.Context(), &nats.Msg{Subject: "jobs.later", Header: header}))
			natstest.Until(t, "the schedule's delivery", func() bool { return r.info(ownConsumer).Delivered.Stream > 0 })
			p = r.open(jobs, p.close())
			equal(t, "subject", p.take(1)[0].Subject, "jobs.a")
			equal(t, "lost", p.State().Lost, 0)
		})
	}
}

func TestDeleteMarkerIsNoJob(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stream(jetstream.StreamConfig{MaxAge: 3 * time.Second, AllowMsgTTL: true, SubjectDeleteMarkerTTL: time.Hour})
	p := r.open(jobs, nil)
	r.publish("jobs.a", 1)
	p.Ack(p.expect(1))
	natstest.Until(t, "the marker's ack", func() bool { return r.info(ownConsumer).AckFloor.Stream == 2 })
	r.publish("jobs.b", 1)
	p.expect(2)
}

func TestWhatAPublisherSentIsAJob(t *testing.T) {
	t.Parallel()
	plain := newJobFilter(jetstream.StreamConfig{})
	for name, m := range map[string]*nats.Msg{
		"an empty message":                     {},
		"the deletion of a key":                {Header: nats.Header{"KV-Operation": {"DEL"}}},
		"the last of a batch":                  {Header: nats.Header{"Nats-Batch-Commit": {"1"}}},
		"a body under a marker's header":       {Header: nats.Header{markerHeader: {"MaxAge"}}, Data: []byte("1")},
		"a schedule that the stream won't run": {Header: nats.Header{scheduleHeader: {"@hourly"}}},
	} {
		equal(t, name, plain.kindOf(m), job)
	}
}
