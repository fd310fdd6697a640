// Package inquiry declares what a command may ask the worker that runs a route, about single keys and
// messages, and what the worker answers. Both sides choose and collect messages with the same code.
//
// A [Question] is JSON in a request on the namespace's status subject, marked by [Header]. Only the
// route's worker sends an [Answer], which has that header too. A release that knows no questions sends its
// status, without the header. Start at Question.
package inquiry

import (
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/stored"
)

// Header marks a Question and an Answer. Its value is the route's ID.
const Header = "Shaper-Inquiry"

// Question is what a command asks of a route's worker.
type Question struct {
	Selection

	// Sync has the worker first store all its progress, so that NATS says exactly what still waits.
	Sync bool `json:"sync,omitempty"`
	// Limit is the most messages to list. Only messages that exist nowhere but in the worker are listed.
	Limit int `json:"limit,omitempty"`
	// Any lets the worker stop at the first match. Whole asks for the listed messages' headers and bodies.
	Any   bool `json:"any,omitempty"`
	Whole bool `json:"whole,omitempty"`
}

// Answer is what only the worker knows. A command reads the rest from NATS.
type Answer struct {
	// Busy has the selected messages that are in a call, or whose delivery is being settled.
	Busy []stored.Identity `json:"busy,omitempty"`
	// Messages has the oldest of the selected messages that exist only in the worker, and Total counts all such
	// messages.
	Messages []Message `json:"messages,omitempty"`
	Total    int       `json:"total,omitempty"`
	// Partial says that the worker could not look at all its messages, or could not store its progress.
	Partial bool `json:"partial,omitempty"`
	// Dropped says that the selected Identity was dropped a moment ago, since it had been cancelled.
	Dropped bool `json:"dropped,omitempty"`
	// Key describes the selected key.
	Key *Key `json:"key,omitempty"`
}

// Message is a waiting message, as an Answer lists it.
type Message struct {
	// Data is what store.AppendMessage writes. Truncated says that it has only the start of the body.
	Data      []byte `json:"data"`
	Truncated bool   `json:"truncated,omitempty"`
	Key       []byte `json:"key"`
	Due       int64  `json:"due,omitempty"`
}

// Key is what a worker knows of one key.
type Key struct {
	Waiting  int64 `json:"waiting"`
	InFlight int   `json:"in_flight"`
	// Complete says that Waiting counts every message with this key.
	Complete bool          `json:"complete"`
	Oldest   time.Duration `json:"oldest"`
	HeldBy   string        `json:"held_by"`
	Budgets  []Budget      `json:"budgets"`
}

// Budget is what one key has left of one limit.
type Budget struct {
	// Limit is the limit's name, or its number in the route.
	Limit       string `json:"limit"`
	Algorithm   string `json:"algorithm"`
	KeyTemplate string `json:"key_template,omitempty"`
	Key         string `json:"key,omitempty"`
	Shared      bool   `json:"shared,omitempty"`
	// Used says that the limit remembers the key.
	Used bool `json:"used"`
	// Unknown says why there is no Balance.
	Unknown string `json:"unknown,omitempty"`

	*Balance
}

// Balance is the figures of a Budget.
type Balance struct {
	Rate string `json:"rate"`
	// Remaining is what could be spent at once now, of Capacity.
	Remaining int64 `json:"remaining"`
	Capacity  int64 `json:"capacity"`
	// NextAt is when a cost of 1 may be spent, and FreshAt when the whole budget is back. Each is zero if that is
	// now.
	NextAt  time.Time `json:"next_at,omitzero"`
	FreshAt time.Time `json:"fresh_at,omitzero"`
}

// BudgetOf describes a key's budget in a limit, which has the given name in its route.
func BudgetOf(name string, l *budget.Limiter, key string, now budget.Instant) Budget {
	ahead := func(at budget.Instant) time.Time {
		if at <= now {
			return time.Time{}
		}
		return time.Unix(0, int64(at)).UTC()
	}
	status := l.Status(key, now)
	rule := status.Rule
	balance := &Balance{
		Rate: rule.Config().Rate.String(), Remaining: status.Remaining, Capacity: rule.MaxCost(),
		NextAt: ahead(l.NextFor(key, now)), FreshAt: ahead(status.FreshAt),
	}
	if rule.Config().Kind == algorithms.LeakyBucket {
		balance.Capacity = 1
	}
	return Budget{
		Limit: name, Algorithm: string(rule.Config().Kind), KeyTemplate: l.Key, Key: key, Shared: l.Shared, Used: l.Has(key), Balance: balance,
	}
}
