package sources

import (
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	markerHeader   = "Nats-Marker-Reason"
	scheduleHeader = "Nats-Schedule"
)

// kind says whether a stored message is work for the route.
type kind int

const (
	job kind = iota
	// notice is for the server's own use, and is acked unsent: the marker that it leaves for a subject
	// whose last message has gone, or a schedule. When a schedule is due, the server stores the job.
	notice
	// liveSchedule is a schedule in a stream that deletes what is acked. An ack would cancel the job,
	// so it gets none. The server removes it when it has run.
	liveSchedule
)

// jobFilter tells jobs from the other messages in a stream.
type jobFilter struct {
	// schedules is set if the stream can hold schedules. Elsewhere their header means nothing.
	schedules  bool
	ackCancels bool
}

func newJobFilter(cfg jetstream.StreamConfig) jobFilter {
	return jobFilter{
		schedules:  cfg.AllowMsgSchedules || copiesOthers(cfg),
		ackCancels: cfg.AllowMsgSchedules && cfg.Retention != jetstream.LimitsPolicy,
	}
}

func (f jobFilter) kindOf(m *nats.Msg) kind {
	if len(m.Header) == 0 {
		return job
	}
	isSchedule := f.schedules && m.Header.Get(scheduleHeader) != ""
	switch {
	case isSchedule && f.ackCancels:
		return liveSchedule
	case isSchedule, len(m.Data) == 0 && m.Header.Get(markerHeader) != "":
		return notice
	}
	return job
}
