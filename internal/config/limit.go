package config

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/shaper"
)

type sharedLimit struct {
	table *limitTable
	limit shaper.Limit
}

// sharedLimits returns the shared limits by name, or nil if any of their names is bad or unknown.
func (b *builder) sharedLimits(doc *document) map[string]sharedLimit {
	// A limit is described alike on all of its routes, so one http sink gives them all a margin.
	toHTTP := map[string]bool{}
	for _, route := range doc.Routes.items {
		for _, name := range route.SharedLimits.items {
			toHTTP[name.v] = toHTTP[name.v] || route.Sink.Type.v == "http"
		}
	}
	shared, names, badName := map[string]sharedLimit{}, nameLines{}, false
	for _, t := range doc.SharedLimits.items {
		http, listed := toHTTP[t.Name.v]
		if t.usable() && !t.Name.written() {
			b.report.lacks(t, "name", "[[shared_limit]] needs a name, for routes to list in shared_limits")
		} else if !listed {
			b.report.warn(t, "no route lists %q in its shared_limits, so it limits nothing", t.Name.shown)
		}
		badName = badName || !t.Name.usable()
		b.checkUnique(names, &t.Name, "shared limit")
		limit := b.limit(t, http, rules.SharedLimit)
		limit.Shared = true
		shared[t.Name.v] = sharedLimit{t, limit}
	}
	if badName && len(b.report.problems)+len(b.report.missing) > 0 {
		return nil
	}
	return shared
}

// limit checks and builds a limit. If the limit may not overflow, onlyWait names it for the error, as in
// "a shared limit".
func (b *builder) limit(t *limitTable, toHTTP bool, onlyWait string) shaper.Limit {
	limit := shaper.Limit{
		Config: algorithms.Config{
			Kind:             algorithms.Kind(t.Algorithm.v),
			Rate:             t.Rate.r,
			Margin:           t.Margin.d,
			Burst:            t.Burst.n,
			Capacity:         t.Capacity.n,
			Warmup:           t.Warmup.d,
			FromFirstMessage: t.Align.v == "first_message",
			Slots:            int(t.Slots.n),
		},
		Name:     t.Name.v,
		Key:      t.Key.v,
		Overflow: b.overflow(t, onlyWait),
	}
	if t.Timezone.usable() && !strings.EqualFold(t.Timezone.v, "UTC") {
		limit.Timezone = t.Timezone.v
	}
	if t.Cost.state != unknown {
		limit.Cost = t.Cost.v
	}
	if t.ActualCost.usable() {
		limit.ActualCost = t.ActualCost.v
		if !toHTTP {
			b.report.warn(&t.ActualCost, "only an http sink has answers to read, so the charge will always stand")
		}
	}
	if toHTTP && !t.Margin.written() {
		limit.Margin = algorithms.AutoMargin
	}
	b.checkKey(&t.Key)
	b.limitLookup(t, &limit)
	cost := &t.Cost
	if len(t.lookups) > 0 {
		cost = new(numberOrTemplate) // An entry may allow a cost that the defaults do not.
	}
	baseValid := b.checkArithmetic(limit.Config, cost,
		&t.Algorithm, &t.Rate, &t.Burst, &t.Capacity, &t.Margin, &t.Warmup, &t.Align, &t.Timezone, &t.Slots)
	limit.Overrides = b.overrides(t, limit.Config, baseValid)
	return limit
}

// overflow returns the limit's policy, which it also leaves in t.Overflow.
func (b *builder) overflow(t *limitTable, onlyWait string) shaper.Overflow {
	capacity := &t.Capacity
	for _, o := range t.Overrides.items {
		if !capacity.written() {
			capacity = &o.Capacity
		}
	}
	rule := rules.Limit{Kind: algorithms.Kind(t.Algorithm.v), HasCapacity: capacity.written(), OnlyWait: onlyWait}
	if t.Overflow.usable() {
		rule.Overflow, rule.HasCapacity = t.Overflow.v, rule.HasCapacity || b.report.wasMisplaced("capacity")
	} else if t.Overflow.written() {
		rule.Overflow = "wait" // The policy is unknown or has had its error.
	}
	policy, fault := rule.Policy()
	switch {
	case fault == nil:
		t.Overflow.v = policy
	case fault.Field == "overflow":
		b.report.fail(&t.Overflow, "%s", fault.Cause)
	case capacity.usable():
		b.report.fail(capacity, "%s", fault.Cause)
	}
	if t.Overflow.state == unknown {
		return shaper.Wait
	}
	return shaper.Overflow(t.Overflow.v)
}

// checkArithmetic has package algorithms validate a limit, and reports whether it is known to be valid.
// Each error is reported at the key that it names, or else at the first of keys.
func (b *builder) checkArithmetic(c algorithms.Config, cost *numberOrTemplate, keys ...field) bool {
	if keys[0].at().state == absent || slices.ContainsFunc(keys, func(s field) bool { return s.at().state >= unknown }) {
		return false
	}
	algorithm, err := algorithms.New(c)
	for _, fault := range unjoin(err) {
		at, cause := keys[0], fault.Error()
		if invalid, ok := errors.AsType[*algorithms.FieldError](fault); ok {
			if i := slices.IndexFunc(keys, func(s field) bool { return s.at().name == invalid.Field && s.at().written() }); i >= 0 {
				at, cause = keys[i], invalid.Cause
			}
		}
		b.report.fail(at, "%s", cause)
	}
	if err == nil && cost.constant() && cost.n > algorithm.MaxCost() {
		b.report.fail(cost, "%d can never leave: the limit on line %d lets out at most %d at once", cost.n, keys[0].at().line, algorithm.MaxCost())
	}
	return err == nil
}

// unjoin undoes errors.Join.
func unjoin(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	} else if err != nil {
		return []error{err}
	}
	return nil
}

func (b *builder) overrides(t *limitTable, base algorithms.Config, baseValid bool) map[string]shaper.Override {
	if len(t.Overrides.items) == 0 {
		return nil
	}
	if !t.Key.written() {
		b.report.lacks(&t.Overrides, "key", `an override is for one value of its limit's key, and the limit has none: add one, such as key = "{subject.2}"`)
	}
	overrides, keys := map[string]shaper.Override{}, nameLines{}
	for _, o := range t.Overrides.items {
		if o.usable() && !o.Rate.written() && !o.Burst.written() && !o.Capacity.written() && !b.report.wasMisplaced("burst", "capacity") {
			b.report.lacks(o, "rate", "an override needs a rate, a burst or a capacity")
		}
		b.report.warnOfPattern(&o.Key.text, "write one override for each value of the key")
		b.checkUnique(keys, &o.Key.text, "override")
		overrides[o.Key.v] = shaper.Override{Rate: o.Rate.r, Burst: o.Burst.n, Capacity: o.Capacity.n}
		if baseValid {
			c := base
			c.Rate, c.Burst, c.Capacity = cmp.Or(o.Rate.r, c.Rate), cmp.Or(o.Burst.n, c.Burst), cmp.Or(o.Capacity.n, c.Capacity)
			b.checkArithmetic(c, &t.Cost, o, &o.Rate, &o.Burst, &o.Capacity)
		}
	}
	return overrides
}
