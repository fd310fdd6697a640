package budget

import "github.com/shaper/shaper/internal/table"

// ClearRules undoes SetRule for every key. Each budget follows when it is next used, and keeps what it
// has spent.
func (l *Limiter) ClearRules(now Instant) {
	if l.keyRules.Len() == 0 {
		return
	}
	l.keyRules = table.Table[keyRule]{}
	same := *l.rules
	same.since = now
	l.adopt(&same)
	l.set.Snapshot()
}
