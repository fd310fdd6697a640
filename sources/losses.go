package sources

import (
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/consumer"
	"github.com/shaper/shaper/internal/subject"
)

// lossCounter follows how many messages wait in the stream, and counts those that are removed before
// the route gets them: by a limit, a purge or a rollup, or because the consumer had expired. The
// server does not report them.
//
// Where the consumer reads the whole stream, each sequence that it skips is a lost message. Elsewhere
// a skipped sequence may be on another subject, so only a fall in the number waiting counts. That is
// never too many, but new messages can hide some.
type lossCounter struct {
	// disabled is set if the only messages that the stream removes are schedules that have run.
	disabled    bool
	wholeStream bool
	// limited is set if the stream has a setting that removes messages. The server's number of waiting
	// messages can dip, as after an election, so elsewhere a fall is not enough to count.
	limited bool
	counted uint64 // sequences up to here are accounted for
	pending int64
	total   int64
}

func (l *lossCounter) configure(space store.Space, stream jetstream.StreamConfig, reader jetstream.ConsumerConfig) {
	l.disabled = stream.AllowMsgSchedules && len(evictions(stream)) == 0
	l.limited = len(evictions(stream)) > 0 || stream.AllowRollup
	stream.Subjects = consumer.StreamSubjects(space, stream)
	// A mirror has the gaps of its origin, and last_per_subject skips messages by design.
	l.wholeStream = stream.Mirror == nil && reader.DeliverPolicy != jetstream.DeliverLastPerSubjectPolicy &&
		subject.Within(storedSubjects(stream), consumer.Subjects(reader))
}

func (l *lossCounter) add(lost int64) {
	if !l.disabled {
		l.total += max(lost, 0)
	}
}

// delivered takes a delivery, behind which pending messages wait.
func (l *lossCounter) delivered(seq uint64, pending int64) {
	if seq > l.counted {
		skipped := int64(seq - l.counted - 1)
		if l.wholeStream {
			l.add(skipped)
		} else if l.limited {
			l.add(min(skipped, l.pending-pending-1))
		}
		l.counted = seq
	}
	l.pending = pending
}

// audited takes the stream's first sequence and the number waiting, when no delivery is on its way.
func (l *lossCounter) audited(first uint64, pending int64) {
	gone := max(first, l.counted+1) - 1
	switch {
	case l.wholeStream:
		l.add(int64(gone - l.counted))
	case l.limited:
		l.add(l.pending - pending)
	case pending == 0:
		l.add(min(int64(gone-l.counted), l.pending)) // as after a purge
	}
	l.counted, l.pending = gone, pending
}

// start sets the sequence from which a new Reader counts, and counts what has gone since past was taken.
func (l *lossCounter) start(stream *jetstream.StreamInfo, reader *jetstream.ConsumerInfo, past mark) {
	sent, state := reader.Delivered, stream.State
	known := past.sameStream(stream)
	recreated := reader.Created.UnixNano() != past.consumerCreated && sent.Consumer == 0
	switch {
	case known && (recreated || sent.Consumer == past.delivery):
		// Nothing has been delivered since the mark, though the server may have moved the consumer
		// past what was removed.
		l.counted = min(past.high, state.LastSeq)
		// Except on a limits stream, a message is also removed by its ack, which a crash may have
		// kept out of the mark. There it takes a further sign to call the message lost.
		atLimit := stream.Config.MaxMsgs > 0 && int64(state.Msgs) >= stream.Config.MaxMsgs
		if recreated || stream.Config.Retention == jetstream.LimitsPolicy || state.FirstSeq > past.high+1 || atLimit {
			l.add(l.openBefore(past, state.FirstSeq))
		}
	case known:
		l.counted = max(sent.Stream, min(past.high, state.LastSeq))
	case sent.Consumer > 0:
		l.counted = sent.Stream
	case state.NumDeleted > 0:
		l.counted = state.LastSeq // Gaps from before the route's time are not its losses.
	default:
		l.counted = max(sent.Stream+1, state.FirstSeq) - 1
	}
	l.audited(state.FirstSeq, int64(reader.NumPending))
}

// openBefore returns how many of a mark's unfinished messages are known to have a sequence below first.
func (l *lossCounter) openBefore(m mark, first uint64) (count int64) {
	for _, s := range m.open {
		if s.first >= first {
			break
		}
		switch {
		case l.wholeStream:
			count += int64(min(s.last+1, first) - s.first)
		case s.first < s.last && s.last < first:
			count += 2 // Only the ends of a span are sure to be the route's.
		default:
			count++
		}
	}
	return count
}
