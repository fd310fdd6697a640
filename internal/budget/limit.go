package budget

import "github.com/shaper/shaper/algorithms"

// Limit is one limit as the user wrote it. Its JSON form is stored with its budgets.
type Limit struct {
	Name      string            `json:"name,omitempty"`
	Key       string            `json:"key,omitempty"`
	Cost      string            `json:"cost,omitempty"`
	Config    algorithms.Config `json:"config"`
	Overrides []Override        `json:"overrides,omitempty"`
	// Overflows makes the limit judge publish times. What overflows is dropped if Drops is set, and
	// otherwise dead-lettered.
	Overflows bool `json:"overflows,omitempty"`
	Drops     bool `json:"drops,omitempty"`
	// Shared says that the limit is kept in a Set of its own, under Name.
	Shared bool `json:"shared,omitempty"`
}

// Override is a limit's Config for one key. A later Override of the same key wins.
type Override struct {
	Key    []byte            `json:"key"`
	Config algorithms.Config `json:"config"`
}
