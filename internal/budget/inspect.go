package budget

// Limits returns the limits in force. In a set that is being restored, they are those of the journal.
func (s *Set) Limits() []Limit {
	limits := make([]Limit, s.active)
	for i := range limits {
		limits[i] = s.limiters[i].Limit
	}
	return limits
}

// Has reports whether the limiter remembers a budget for a key.
func (l *Limiter) Has(key string) bool { return l.budgets.Get(key) != nil }

// NextFor returns the earliest time, from now on, at which a key may spend 1.
func (l *Limiter) NextFor(key string, now Instant) Instant { return l.peek(key).Next(now, 1) }
