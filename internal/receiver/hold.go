package receiver

// Hold is what keeps a call from starting. The zero Hold is nothing.
type Hold struct {
	Reason Reason
	Scope  Scope
	// Until is when to check again. Any answer on the route can end a hold sooner, and only an answer
	// ends one that lasts until Never.
	Until Instant
}

// Reason is the kind of a Hold.
type Reason uint8

// The reasons for a Hold.
const (
	None      Reason = iota
	Slots            // as many calls are in flight as are allowed
	Throttled        // the receiver refused a call as too many
	Learned          // the rate that was learned from refusals
	Quota            // the quota that the receiver announced
	Testing          // a call is finding out whether a line's failures are an outage
	Outage
	Caution // several lines have had trouble, which may be the whole API's
)

// Scope is the group of lines that a Hold applies to alike. While one line of a group is held, the
// others need not be checked.
type Scope uint8

// The scopes of a Hold.
const (
	OneLine       Scope = iota
	AllLines            // of the route
	BusyLines           // those with calls in flight that are being answered
	TroubledLines       // those whose last answer was not a success
	Probes              // the troubled lines of a cautious route
	Trials              // its other lines
	Scopes              // the number of scopes
)

// Check returns what keeps a call of l from starting now.
func (r *Route) Check(l *Line, now Instant) Hold {
	if t := l.trouble; t != nil {
		if h := t.hold(l, now); h.Reason != None {
			return h
		}
	}
	if h := r.slots.lineHold(l, now); h.Reason != None {
		return h
	}
	if h := r.CheckRoute(now); h.Reason != None {
		return h
	}
	if r.caution.active {
		if h := r.caution.hold(l, now); h.Reason != None {
			return h
		}
	}
	return r.slots.routeHold(l, now)
}

// CheckRoute returns the pause, quota, learned rate or outage that holds back every line.
func (r *Route) CheckRoute(now Instant) Hold {
	h := r.throttle.hold(now, r.slots.calls)
	if h.Reason == None {
		h = r.outage.hold(now)
	}
	h.Scope = AllLines
	return h
}

func (t *trouble) hold(l *Line, now Instant) Hold {
	if h := t.throttle.hold(now, int(l.calls)); h.Reason != None {
		return h
	}
	if t.failures.testing {
		return Hold{Reason: Testing, Until: Never}
	}
	return t.outage.hold(now)
}

// Pick says which of a line's waiting messages its next call should carry.
type Pick uint8

// The picks. Where no waiting message is untried, the one that has had least trouble stands in.
const (
	// First is the message whose turn it is.
	First Pick = iota
	// FirstUntried skips messages that have had trouble, since the fault may be theirs.
	FirstUntried
	// NewestUntried skips the backlog too, since bad messages tend to be published together.
	NewestUntried
)

// Pick returns which message the next call of l should carry.
func (r *Route) Pick(l *Line) Pick {
	if r.policy.Ordered || l.troubles == 0 {
		return First
	}
	t := l.trouble
	switch strikes := r.throttleOf(l, false).strikes; {
	case t.failures.suspect(), strikes >= suspectMessages:
		return NewestUntried
	case t.failures.repeated, t.outage.active, r.caution.active, strikes >= 3:
		return FirstUntried
	}
	return First
}
