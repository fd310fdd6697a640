package shaper

import (
	"fmt"

	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/template"
)

// setLookup has the scheduler take limits from the simulated entries. The sink's values are not needed.
func (r *simulatedRoute) setLookup() {
	if r.plan.Lookup.Bucket != "" {
		r.SetLookup(schedule.Lookup{Table: &r.entries, Limits: r.plan.limitLookups, Read: func(*Entry) ([]string, error) { return nil, nil }})
	}
}

// addEntry gives a classified message an entry. It fails where a worker would hold the line for ever.
func (r *simulatedRoute) addEntry(it *schedule.Item, now schedule.Instant) error {
	if r.plan.Lookup.Bucket == "" || it.Disposition != nil {
		return nil
	}
	key := r.plan.classifier.EntryKey(it)
	if r.entries.Get(key) != nil {
		return nil
	}
	value := []byte("{}")
	if simulated := r.plan.Lookup.Simulated; simulated != nil {
		value = simulated(key)
	}
	r.entries.Put(nil, lookup.NewRow(key, value, 0))
	if err := r.Entries().Check(key, now); err != nil {
		return fmt.Errorf("route %q would hold the key %q for ever, unless its simulated entry has more (--set lookup.NAME=VALUE, or --lookups): %w", r.plan.Name, key, err)
	}
	return nil
}

// simulatedSink groups messages into calls whatever their entry lacks.
type simulatedSink struct{ *openSink }

// SameCall implements schedule.Sink.
func (s simulatedSink) SameCall(first, next *schedule.Item) bool {
	entry := first.Entry
	first.Entry, next.Entry = template.AnyEntry, template.AnyEntry
	same := s.openSink.SameCall(first, next)
	first.Entry, next.Entry = entry, entry
	return same
}
