package algorithms

import (
	"errors"
	"fmt"
	"time"
)

// Kind names an algorithm.
type Kind string

// The algorithms.
const (
	LeakyBucket   Kind = "leaky_bucket"
	TokenBucket   Kind = "token_bucket"
	FixedWindow   Kind = "fixed_window"
	SlidingWindow Kind = "sliding_window"
)

// AutoMargin as a Config's Margin means 1% of the period, and at most 250 ms.
const AutoMargin time.Duration = -1

// Config describes one limit. It is comparable, and its JSON form is stored with budgets.
type Config struct {
	Kind Kind `json:"kind"`
	Rate Rate `json:"rate"`

	// Margin keeps departures this far from a clock window's edges, and lengthens any other period.
	Margin time.Duration `json:"margin,omitempty"`
	// Burst is how many a token bucket lets out at once.
	Burst int64 `json:"burst,omitempty"`
	// Capacity is how many a leaky bucket holds. Zero means that it never overflows.
	Capacity int64 `json:"capacity,omitempty"`
	// Warmup is the time over which a bucket's rate climbs from a third to full.
	Warmup time.Duration `json:"warmup,omitempty"`
	// FromFirstMessage starts a fixed window with its first message, not by the clock.
	FromFirstMessage bool `json:"from_first_message,omitempty"`
	// Timezone is the IANA zone of a fixed window's clock. Empty means UTC.
	Timezone string `json:"timezone,omitempty"`
	// Slots is the most instants that a sliding window remembers. Zero means 1000.
	Slots int `json:"slots,omitempty"`
}

// The bounds of a Config. Within them no arithmetic overflows.
const (
	maxCount  = 1_000_000_000_000_000 // of a rate, a burst, a capacity or a cost
	maxMonths = 120
	maxPeriod = 3660 * day    // also of a margin or a warm-up
	maxRefill = 3 * maxPeriod // of a whole burst or capacity
	maxSlots  = 1_000_000
)

// FieldError says what is wrong with one field of a Config.
type FieldError struct {
	// Field is the field's key in shaper's file, such as "rate", "burst" or "align".
	Field string
	// Cause completes a sentence that starts with Field.
	Cause string
}

func (e *FieldError) Error() string { return e.Field + " " + e.Cause }

// Meter returns the limit that judges publish times for overflow. A leaky bucket with a Capacity
// becomes a token bucket with that burst, and nothing warms up. A clock window loses its margin,
// which moves calls but does not lower their count.
func Meter(c Config) Config {
	c.Warmup = 0
	if c.Kind == LeakyBucket && c.Capacity > 0 {
		c.Kind, c.Burst, c.Capacity = TokenBucket, c.Capacity, 0
	}
	if c.followsClock() {
		c.Margin = 0
	}
	return c
}

func (c Config) followsClock() bool { return c.Kind == FixedWindow && !c.FromFirstMessage }

func (c Config) isBucket() bool { return c.Kind == LeakyBucket || c.Kind == TokenBucket }

// resolved returns c as the arithmetic needs it: with a real margin, and for a window with a count
// such as 0.4 turned into one call in each longer period.
func (c Config) resolved() Config {
	if r := c.Rate; !c.isBucket() && r.Scale > r.Count && r.Count > 0 && r.Months == 0 {
		c.Rate = Rate{Count: 1, Period: time.Duration(ceilDiv(int64(r.Period), r.Count))}
	}
	if c.Margin == AutoMargin {
		c.Margin = min(c.Rate.length()/100, 250*time.Millisecond)
	}
	return c
}

// check returns a FieldError for each fault of a resolved Config, joined.
func (c Config) check() error {
	var faults []error
	refuse := func(bad bool, field, format string, args ...any) {
		if bad {
			faults = append(faults, &FieldError{field, fmt.Sprintf(format, args...)})
		}
	}
	refuse(!c.isBucket() && c.Kind != FixedWindow && c.Kind != SlidingWindow, "algorithm",
		"must be %s, %s, %s or %s, not %q", LeakyBucket, TokenBucket, FixedWindow, SlidingWindow, c.Kind)
	if len(faults) > 0 {
		return errors.Join(faults...)
	}

	badRate := c.Rate.check()
	refuse(badRate != nil, "rate", "%v", badRate)
	refuse(c.Rate.Months != 0 && c.Kind != FixedWindow, "rate",
		"can be in months only for %s; give a number of days, such as 30d", FixedWindow)
	refuse(badRate == nil && c.Rate.Scale > 1 && !c.isBucket(), "rate",
		"%s is not a whole count, which a window needs; round it, or write %s to allow that many at once",
		c.Rate, Rate{Count: c.Rate.Count, Period: c.Rate.Period, Months: c.Rate.Months})
	refuse(c.Margin < 0 || c.Margin > maxPeriod, "margin", "must be between 0s and 10 years")
	refuse(c.Warmup < 0 || c.Warmup > maxPeriod, "warmup", "must be between 0s and 10 years")

	// What follows from the rate is judged only if the rate itself is valid.
	largest := int64(maxCount)
	if len(faults) == 0 && c.isBucket() {
		largest = newPace(c).largest()
	}
	refuse(len(faults) == 0 && c.followsClock() && 2*c.Margin >= c.Rate.shortest(), "margin",
		"must be less than half the window, since it applies to both edges")

	const tooLarge = "must be between 1 and %d at this rate"
	refuse(c.Kind == TokenBucket && c.Burst == 0, "burst", "is required for %s, and must be at least 1", TokenBucket)
	refuse(c.Kind == TokenBucket && (c.Burst < 0 || c.Burst > largest), "burst", tooLarge, largest)
	refuse(c.Kind == LeakyBucket && (c.Capacity < 0 || c.Capacity > largest), "capacity", tooLarge, largest)
	refuse(c.Kind == SlidingWindow && (c.Slots < 0 || c.Slots > maxSlots), "slots", "must be between 1 and %d", maxSlots)

	const onlyFor = "applies only to %s"
	refuse(c.Burst != 0 && c.Kind != TokenBucket, "burst", onlyFor, TokenBucket)
	refuse(c.Capacity != 0 && c.Kind != LeakyBucket, "capacity", onlyFor, LeakyBucket)
	refuse(c.Warmup != 0 && !c.isBucket(), "warmup", onlyFor, LeakyBucket+" and "+TokenBucket)
	refuse(c.Slots != 0 && c.Kind != SlidingWindow, "slots", onlyFor, SlidingWindow)
	refuse(c.FromFirstMessage && c.Kind != FixedWindow, "align", onlyFor, FixedWindow)
	refuse(c.Timezone != "" && !c.followsClock(), "timezone", onlyFor, "a "+FixedWindow+" that follows the clock")
	if c.followsClock() {
		// "Local" would give each worker its own windows.
		_, err := time.LoadLocation(c.Timezone)
		refuse(err != nil || c.Timezone == "Local", "timezone",
			`%q is not a known zone; use a name such as "America/New_York" or "UTC"`, c.Timezone)
	}
	return errors.Join(faults...)
}
