package shaper

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/receiver"
	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/internal/timing"
)

// plan is a Route that has been checked, with its defaults filled in. It is immutable.
type plan struct {
	Route
	limitIDs     control.LimitIDs
	limitLookups []*lookup.Limit // one for each limit; nil unless entries give its rule
	classifier   *schedule.Classifier
	hours        timing.Hours
	results      *template.Template // nil if there are none
	callers      CallerSource       // nil for any other source
	// leases names what a worker must hold to run the route: itself, and then its shared limits.
	leases []string
}

func checkName(what, name string) error {
	if !rules.Name.MatchString(name) {
		return fmt.Errorf("%s %q is not valid: %s", what, name, rules.NameAdvice)
	}
	return nil
}

// newPlans checks routes, each alone and against each other.
func newPlans(routes []Route) ([]*plan, error) {
	var plans []*plan
	var errs []error
	shared := map[string]Limit{}
	for _, r := range routes {
		p, err := newPlan(r)
		if err == nil && slices.ContainsFunc(plans, func(q *plan) bool { return q.ID == p.ID || q.Name == p.Name }) {
			err = errors.New("another route has its name or ID")
		}
		for _, l := range r.Limits {
			if first, seen := shared[l.Name]; l.Shared && seen && !reflect.DeepEqual(first, l) {
				err = fmt.Errorf("shared limit %q differs from another route's", l.Name)
			} else if l.Shared {
				shared[l.Name] = l
			}
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("route %q: %w", r.Name, err))
			continue
		}
		plans = append(plans, p)
	}
	return plans, errors.Join(append(errs, checkSharedLookups(plans))...)
}

func newPlan(r Route) (*plan, error) {
	r.ID = cmp.Or(r.ID, r.Name)
	r.Retry = Retry{
		Attempts:   cmp.Or(r.Retry.Attempts, 12),
		Backoff:    cmp.Or(r.Retry.Backoff, time.Second),
		MaxBackoff: cmp.Or(r.Retry.MaxBackoff, max(5*time.Minute, r.Retry.Backoff)),
	}
	if err := cmp.Or(checkName("the name", r.Name), checkName("the ID", r.ID)); err != nil {
		return nil, err
	}
	if r.Source == nil || r.Sink == nil {
		return nil, errors.New("it needs a source and a sink")
	}
	if r.Retry.Attempts < 0 || r.Retry.Backoff < 0 || r.Retry.MaxBackoff < 0 || r.MaxWait < 0 {
		return nil, errors.New("neither Retry nor MaxWait can be negative")
	}
	p := &plan{Route: r, leases: []string{control.RouteOwner(r.ID)}}
	if err := p.setLimitLookups(); err != nil {
		return nil, err
	}
	r = p.Route
	for _, l := range r.Limits {
		p.limitIDs = p.limitIDs.Append(l.Name, l.Key, l.Config)
	}
	if err := p.checkCallers(); err != nil {
		return nil, err
	}
	limits := p.limits(nil, time.Time{})
	for i, l := range r.Limits {
		if err := cmp.Or(l.check(), limits[i].Validate()); err != nil {
			return nil, fmt.Errorf("limit %d: %w", i+1, err)
		}
		if owner := control.SharedOwner(l.Name); l.Shared && slices.Contains(p.leases, owner) {
			return nil, fmt.Errorf("shared limit %q is listed twice", l.Name)
		} else if l.Shared {
			p.leases = append(p.leases, owner)
		}
	}
	var err error
	if r.Results != "" {
		p.results, err = template.Parse(r.Results, template.Subject)
		if err != nil {
			return nil, fmt.Errorf("results: %w", err)
		}
	}
	if err := p.checkTiming(); err != nil {
		return nil, err
	}
	p.classifier, err = schedule.NewClassifier(schedule.Shape{
		Key: r.Key, Ordered: r.Ordered, Priority: r.Priority, NotBefore: r.NotBefore, Timezone: r.Timezone, CollapseKey: r.Collapse.Key,
		Bucket: r.Lookup.Bucket, LookupKey: r.Lookup.Key,
	}, limits)
	if err != nil {
		return nil, err
	}
	return p, p.checkLookup()
}

// checkTiming checks NotBefore, Hours and Collapse, apart from their templates, and reads the hours.
func (p *plan) checkTiming() (err error) {
	c := p.Collapse
	switch {
	case c.Wait < 0 || c.Longest != 0 && c.Longest < c.Wait:
		return errors.New("a Collapse's Wait cannot be negative, or longer than its Longest")
	case c.Key == "" && c != Collapse{}:
		return errors.New("a Collapse needs a Key")
	case p.Timezone != "" && len(p.Hours) == 0:
		return errors.New("a Timezone needs Hours")
	case (p.NotBefore != "" || c.Key != "") && slices.ContainsFunc(p.Limits, func(l Limit) bool { return l.overflow() != Wait }):
		return errors.New(rules.TimedLimits + " can only wait")
	}
	p.hours, err = timing.ParseHours(p.Hours)
	if err != nil {
		return fmt.Errorf("hours: %w", err)
	}
	return nil
}

func (l Limit) check() error {
	if !slices.Contains([]Overflow{"", Wait, Drop, DeadLetter}, l.Overflow) {
		return fmt.Errorf("%q is not an overflow policy", l.Overflow)
	}
	if _, fault := l.rules().Policy(); fault != nil {
		return fault
	}
	if l.Shared {
		return checkName("the name", l.Name)
	}
	return nil
}

func (l Limit) rules() rules.Limit {
	r := rules.Limit{Kind: l.Kind, Overflow: string(l.Overflow), HasCapacity: l.Capacity > 0}
	for _, o := range l.Overrides {
		r.HasCapacity = r.HasCapacity || o.Capacity > 0
	}
	if l.Shared {
		r.OnlyWait, r.Overflow = rules.SharedLimit, cmp.Or(r.Overflow, string(Wait))
	}
	return r
}

// overflow returns the policy in force for a limit that has passed check.
func (l Limit) overflow() Overflow {
	policy, _ := l.rules().Policy()
	return Overflow(policy)
}

// owner returns the name under which a limit's budgets, lease and orders are stored.
func (p *plan) owner(l Limit) string {
	if l.Shared {
		return control.SharedOwner(l.Name)
	}
	return p.leases[0]
}

// limits returns the route's limits, with the rates that operators have ordered.
func (p *plan) limits(orders map[string]control.Orders, now time.Time) []budget.Limit {
	limits := make([]budget.Limit, len(p.Limits))
	for i, l := range p.Limits {
		rates := slices.DeleteFunc(slices.Clone(orders[p.owner(l)].Rates), func(r control.Rate) bool {
			return r.Limit != p.limitIDs[i] || r.Lapsed(now)
		})
		// An order may date from an earlier file, and have a rate that this algorithm cannot keep.
		limits[i] = l.with(rates)
		if len(rates) > 0 && limits[i].Validate() != nil {
			limits[i] = l.with(nil)
		}
		limits[i].ID = p.limitIDs[i]
	}
	return limits
}

// with returns the limit as package budget takes it, with the rates that operators have ordered.
func (l Limit) with(rates []control.Rate) budget.Limit {
	out := budget.Limit{
		Name: l.Name, Key: l.Key, Cost: l.Cost, ActualCost: l.ActualCost, Config: l.Config, Shared: l.Shared,
		Overflows: l.overflow() != Wait, Drops: l.overflow() == Drop,
	}
	overrides, ordered := map[string]Override{}, map[string]algorithms.Rate{}
	maps.Copy(overrides, l.Overrides)
	for _, r := range rates {
		if r.Key == nil {
			out.Config.Rate, out.FileRate = r.Rate, l.Rate
			continue
		}
		key := string(*r.Key)
		overrides[key], ordered[key] = l.Overrides[key], r.Rate
	}
	for _, key := range slices.Sorted(maps.Keys(overrides)) {
		c, file := out.Config, overrides[key]
		c.Rate, c.Burst, c.Capacity = cmp.Or(ordered[key], file.Rate, c.Rate), cmp.Or(file.Burst, c.Burst), cmp.Or(file.Capacity, c.Capacity)
		o := budget.Override{Key: []byte(key), Config: c}
		if _, own := ordered[key]; own {
			o.FileRate = cmp.Or(file.Rate, l.Rate)
		} else if file.Rate == (algorithms.Rate{}) {
			o.FileRate = out.FileRate
		}
		out.Overrides = append(out.Overrides, o)
	}
	return out
}

// policy returns what the scheduler is to keep to, except what withTraits adds.
func (p *plan) policy(orders map[string]control.Orders, now time.Time) schedule.Policy {
	own := orders[p.leases[0]]
	policy := schedule.Policy{
		Limits: p.limits(orders, now), MaxWait: p.MaxWait, DropExpired: p.DropExpired, Callers: p.callers != nil,
		Policy: receiver.Policy{Attempts: p.Retry.Attempts, Backoff: p.Retry.Backoff, MaxBackoff: p.Retry.MaxBackoff},
		Hours:  p.hours, CollapseWait: p.Collapse.Wait, CollapseLongest: cmp.Or(p.Collapse.Longest, 10*p.Collapse.Wait),
		MemoryLimit: p.Source.MemoryLimit(), Paused: own.Paused,
	}
	for _, key := range own.PausedKeys {
		policy.PausedKeys = append(policy.PausedKeys, string(key))
	}
	return policy
}

func withTraits(policy schedule.Policy, t Traits) schedule.Policy {
	policy.Concurrency, policy.MaxConcurrency, policy.ConcurrencyPerKey = t.Concurrency, t.MaxConcurrency, t.ConcurrencyPerKey
	if t.Concurrency <= 0 && t.MaxConcurrency <= 0 {
		policy.Concurrency = 1
	}
	policy.BatchSize, policy.BatchWait = t.BatchSize, t.BatchWait
	policy.ThrottleRoute, policy.SeparateReceivers = t.ThrottleRoute, t.SeparateReceivers
	return policy
}

// replaces reports whether p can take over from q while the route runs: waiting messages, as
// classified, must belong to the same source, lines and shared budgets under both.
func (p *plan) replaces(q *plan, classified *schedule.Classifier) bool {
	shared := func(p *plan) []Limit {
		return slices.DeleteFunc(slices.Clone(p.Limits), func(l Limit) bool { return !l.Shared })
	}
	return p == q || reflect.DeepEqual(p.Source, q.Source) && classified.Serves(p.classifier, p.limits(nil, time.Time{})) &&
		slices.EqualFunc(shared(p), shared(q), func(a, b Limit) bool { return a.Name == b.Name && a.Key == b.Key && a.Cost == b.Cost })
}
