package lease

import (
	"cmp"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/store"
)

var errGateShut = errors.New("the lease bucket is new: waiting until any earlier leases have run out")

// round holds the decisions that an incarnation draws from its view at one moment. It does not touch NATS.
type round struct {
	*incarnation
	now     time.Time
	grant   *grant
	steady  bool
	roles   map[string]Role
	wanted  map[string]bool
	workers map[string][]Unit // those that may be given names
	free    map[string]bool   // for each lease in the view

	writes   []write
	leases   map[string]Lease
	lost     []string
	handOver []string
	unwanted []string // to be handed over even if no successor can be written
	problem  error
	next     time.Time // when the next round is needed
}

// offer is a free name's planned worker, and since when it has been that.
type offer struct {
	to    string
	since time.Time
}

func (in *incarnation) decide(now time.Time) *round {
	m := in.m
	r := &round{
		incarnation: in, now: now, grant: m.grant.Load(), roles: m.roles(), wanted: map[string]bool{},
		workers: map[string][]Unit{}, free: map[string]bool{}, leases: map[string]Lease{},
		problem: in.newerFormat(), next: now.Add(m.timing.quiet),
	}
	r.steady = m.steady(r.grant, now)
	r.workers[in.id] = m.heartbeat().Units
	for _, unit := range r.workers[in.id] {
		for _, name := range unit.Names {
			r.wanted[name] = true
		}
	}
	r.surveyWorkers()
	targets := plan(r.workers, r.surveyLeases())
	r.keepOrHandOver(targets)
	if r.gateOpen() {
		r.takeOrRelease(targets)
	}
	if !r.steady {
		r.writes, in.offers = nil, nil
		r.handOver = append(r.handOver, r.unwanted...)
	}
	return r
}

// due reports whether a time has come, and if not, asks for a round then.
func (r *round) due(at time.Time) bool {
	if at.After(r.now) && at.Before(r.next) {
		r.next = at
	}
	return !at.After(r.now)
}

// surveyWorkers finds the workers that may be given names, and fences the dead.
func (r *round) surveyWorkers() {
	t := r.m.timing
	for key, e := range r.view {
		if e.Gone && r.now.Sub(e.seen) > t.keep {
			delete(r.view, key)
		}
	}
	for _, e := range r.view {
		// A holder with no heartbeat in the view may only have been missed, so it must be fenced too.
		if _, known := r.view[e.Holder]; !known && isHeartbeat(e.Holder) {
			r.view[e.Holder] = entry{err: errForeign, seen: r.now}
		}
	}
	for id, until := range r.passedOver {
		if r.due(until) {
			delete(r.passedOver, id)
		}
	}
	for id, e := range r.view {
		if !isHeartbeat(id) || id == r.id || e.Gone || errors.Is(e.err, store.ErrNewerFormat) {
			continue
		}
		if _, passedOver := r.passedOver[id]; !passedOver && r.healthy(e, r.now) {
			r.workers[id] = e.Units
		}
		if r.steady && r.due(e.seen.Add(t.term)) && r.due(r.grant.steadySince.Add(t.term)) {
			r.writes = append(r.writes, write{key: id, value: tombstone})
		}
	}
}

// surveyLeases works out what is free and what the caller sees, and returns where each name is.
func (r *round) surveyLeases() map[string]place {
	places := map[string]place{}
	for name, e := range r.view {
		if !isLease(name) {
			continue
		}
		r.free[name] = r.isFree(name, e)
		_, hasSuccessor := r.workers[e.Next]
		_, holderActs := r.workers[e.Holder]
		switch {
		case !r.free[name] && !holderActs:
			places[name] = place{stuck: true}
		case hasSuccessor:
			places[name] = place{worker: e.Next, moving: true}
		case e.Holder == r.id || !r.free[name]:
			places[name] = place{worker: e.Holder}
		}

		holder := r.view[e.Holder]
		lease := Lease{Holder: holder.Name, Alive: r.alive(holder), Successor: hasSuccessor && e.Next != r.id}
		if e.Holder == r.id {
			lease.Holder, lease.Alive = r.m.name, true
		}
		if e.Next == r.id && r.wanted[name] {
			lease.Role = Next
		}
		if lease != (Lease{}) {
			r.leases[name] = lease
		}
	}
	return places
}

// isFree reports whether nobody can be a valid holder of the lease at the revision in the view.
func (r *round) isFree(name string, e entry) bool {
	t := r.m.timing
	switch holder := r.view[e.Holder]; {
	case errors.Is(e.err, store.ErrNewerFormat):
		return false
	case e.err != nil: // Someone deleted or overwrote it: give its holder time to notice.
		return r.due(e.seen.Add(t.term))
	case e.Holder == r.id:
		return r.roles[name] == None
	default:
		return e.Holder == "" || holder.Gone && r.due(holder.seen.Add(t.grace))
	}
}

// keepOrHandOver decides on the names that the caller is using.
func (r *round) keepOrHandOver(targets map[string]string) {
	for name, role := range r.roles {
		e := r.view[name]
		next, planned := targets[name]
		stays := r.wanted[name] && planned && (next == r.id || next == "")
		if next == r.id {
			next = ""
		}
		if !r.wanted[name] {
			r.unwanted = append(r.unwanted, name)
		}
		switch {
		case role == Lost:
		case e.Holder != r.id:
			r.lost = append(r.lost, name)
		case e.Next != next:
			r.writes = append(r.writes, write{key: name, value: record{Holder: r.id, Next: next}})
		case !stays:
			r.handOver = append(r.handOver, name)
		}
	}
}

// gateOpen reports whether leases may be taken, and opens the gate once it has been shut for a term.
func (r *round) gateOpen() bool {
	gate, known := r.view[gateKey]
	if !known {
		gate.seen = r.now
		r.view[gateKey] = gate
	}
	if gate.Open {
		return true
	}
	r.problem = cmp.Or(r.problem, errGateShut)
	if !errors.Is(gate.err, store.ErrNewerFormat) && r.due(gate.seen.Add(r.m.timing.term+r.m.timing.retry)) {
		r.writes = append(r.writes, write{key: gateKey, value: record{Open: true}})
	}
	return false
}

// takeOrRelease decides on the free names.
func (r *round) takeOrRelease(targets map[string]string) {
	offers := map[string]offer{}
	for name, to := range targets {
		if free, known := r.free[name]; to == "" || known && !free || r.roles[name] != None {
			continue
		}
		if to == r.id {
			r.writes = append(r.writes, write{key: name, value: record{Holder: r.id}, take: true})
			continue
		}
		o := r.offers[name]
		if o.to != to {
			o = offer{to: to, since: r.now}
		}
		offers[name] = o
		if _, passedOver := r.passedOver[to]; !passedOver && r.steady && r.due(o.since.Add(r.m.timing.takeTimeout)) {
			r.m.log.Warn("a worker is not taking its leases: passing it over", zap.String("peer", r.view[to].Name))
			r.passedOver[to] = r.now.Add(r.m.timing.passOver)
			r.next = r.now
		}
	}
	r.offers = offers

	for name, free := range r.free {
		switch e, to := r.view[name], targets[name]; {
		case !free || e.Gone || to == r.id:
		case e.Holder == r.id || to == "": // This worker has released it, or its holder is gone and no worker wants it.
			r.writes = append(r.writes, release(name, to))
		}
	}
}
