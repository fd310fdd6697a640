package control

import (
	"fmt"
	"slices"

	"github.com/shaper/shaper/algorithms"
)

// LimitIDs identifies the limits of one route to their budgets, and in an operator's orders.
type LimitIDs []string

// Append adds the ID of the route's next limit: its name or, failing that, its algorithm, key and
// period. So an order stays with its limit when the limits are reordered.
func (ids LimitIDs) Append(name, key string, c algorithms.Config) LimitIDs {
	base := name
	if base == "" {
		base = fmt.Sprintf("%s %q %d %d", c.Kind, key, c.Rate.Period, c.Rate.Months)
	}
	id := base
	for n := 2; slices.Contains(ids, id); n++ {
		id = fmt.Sprintf("%s #%d", base, n)
	}
	return append(ids, id)
}
