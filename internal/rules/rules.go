// Package rules holds the rules for routes that both the file and the Go library enforce, so that the
// two cannot disagree. The file reports an error at its line, and the library at its route.
package rules

import (
	"fmt"
	"regexp"

	"github.com/shaper/shaper/algorithms"
)

// Name matches the names of routes, shared limits and namespaces, which become parts of NATS subjects.
var Name = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// NameAdvice tells a user what Name matches.
const NameAdvice = "use 1 to 64 letters, digits, _ and -"

// The limits that cannot overflow, as Limit.OnlyWait names them.
const (
	SharedLimit = "a shared limit"
	TimedLimits = "the limits of a route with not_before or collapse"
	BatchLimits = "the limits of a route with a batch"
)

// Limit is what decides a limit's overflow policy.
type Limit struct {
	Kind algorithms.Kind
	// Overflow is the policy that the user gave. It is empty if they gave none.
	Overflow string
	// HasCapacity is set if the limit, or any of its overrides, has a capacity.
	HasCapacity bool
	// OnlyWait names the limit for an error, if it is of a kind that cannot overflow.
	OnlyWait string
}

// Policy returns the overflow policy in force, or the field that is at fault.
func (l Limit) Policy() (string, *algorithms.FieldError) {
	switch overflows := l.Overflow != "" && l.Overflow != "wait"; {
	case overflows && l.OnlyWait != "":
		return l.Overflow, &algorithms.FieldError{Field: "overflow", Cause: l.OnlyWait + ` can only "wait"`}
	case overflows && l.Kind == algorithms.LeakyBucket && !l.HasCapacity:
		return l.Overflow, &algorithms.FieldError{Field: "overflow", Cause: "a leaky bucket overflows only if it has a capacity: add one, or remove this"}
	case l.Overflow != "":
		return l.Overflow, nil
	case l.HasCapacity && l.OnlyWait != "":
		return "wait", &algorithms.FieldError{Field: "capacity", Cause: fmt.Sprintf("makes the bucket overflow, but %s can only wait: remove it", l.OnlyWait)}
	case l.HasCapacity:
		return "dead_letter", nil
	}
	return "wait", nil
}
