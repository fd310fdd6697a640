package shaper

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/parking"
	"github.com/shaper/shaper/internal/stored"
)

// restore finds where the route's last run left off, and indexes its parked messages. It returns the
// messages that the source had handed out and that are not parked.
func (p *parker) restore(source Source) (held []Message, err error) {
	r := p.runner
	ctx, state := r.running, r.writers[0].state
	if r.reader == nil {
		env := r.env
		env.MarkInDoubt = state.MarkInDoubt()
		reader, err := source.Open(ctx, env, state.Mark())
		if err != nil {
			return nil, err
		}
		r.reader = reader
		if r.volatile {
			r.core.reader = reader
		}
	}
	r.route = schedule.NewRoute(r.classifier, state, p, rand.Uint64())
	r.route.SetLag(r.stores.lag())
	if !r.volatile {
		if held, err = r.reader.Read(ctx, nil); err != nil {
			return nil, err
		}
	}
	if r.stores.parking == nil || r.callers != nil { // What an earlier source left parked stays there.
		return held, nil
	}
	parked, newest, err := p.scan(ctx, held)
	if err != nil {
		return nil, fmt.Errorf("reading the parked messages: %w", err)
	}
	// Under a new key, or after a write that failed in part, a held message may belong between two
	// parked ones. Parking it too has them all sorted together.
	var among []*Message
	for i := range held {
		if m := &held[i]; !parked[m.Sequence] && !m.Published.After(newest) {
			among = append(among, m)
		}
	}
	p.parkAndIndex(ctx, among, parked)
	r.route.Indexed()
	var acks []uint64
	held = slices.DeleteFunc(held, func(m Message) bool {
		if parked[m.Sequence] {
			acks = append(acks, m.Sequence)
		}
		return parked[m.Sequence]
	})
	r.reader.Ack(acks)
	return held, nil
}

// scan indexes the parked messages, and returns when the newest was published or fell due. It also returns
// the sequences of the held messages that are parked too, as after a crash between parking and acking.
func (p *parker) scan(ctx context.Context, held []Message) (parked map[uint64]bool, newest time.Time, err error) {
	r := p.runner
	parked = map[uint64]bool{}
	published := map[uint64]time.Time{}
	for _, m := range held {
		published[m.Sequence] = m.Published
	}
	now := r.engine.clock.now()
	err = r.stores.parking.Scan(ctx, r.env.RouteID, r.classifier, func(rec stored.Record) {
		for _, tag := range rec.Tags {
			at := time.Unix(0, tag.Published)
			joined := at
			if tag.Due != 0 && tag.Due <= int64(now) {
				joined = time.Unix(0, tag.Due)
			}
			if joined.After(newest) {
				newest = joined
			}
			if !tag.Replay && published[tag.Sequence].Equal(at) {
				parked[tag.Sequence] = true
			}
		}
		r.route.Index(rec, now)
		p.lastRecord = max(p.lastRecord, rec.Sequence)
	})
	return parked, newest, err
}

// parkAndIndex parks the messages that there is room for, and adds their sequences to parked.
func (p *parker) parkAndIndex(ctx context.Context, msgs []*Message, parked map[uint64]bool) {
	r := p.runner
	if len(msgs) == 0 {
		return
	}
	refs, _ := r.stores.parking.Write(ctx, r.env.RouteID, r.classifier, msgs)
	records := map[uint64][]Message{}
	for i, ref := range refs {
		if ref != 0 {
			records[ref.Record()] = append(records[ref.Record()], *msgs[i])
			parked[msgs[i].Sequence] = true
		}
	}
	for record, msgs := range records {
		r.route.Index(parking.RecordOf(record, msgs, r.classifier), r.engine.clock.now())
	}
}
