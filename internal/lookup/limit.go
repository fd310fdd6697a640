package lookup

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

// Limit is the parts of a limit that entries give. It is immutable.
type Limit struct {
	// Each is nil if the file gives that part.
	rate, burst, capacity *template.Template
	// defaults has a zero field for each part without a default.
	defaults budget.KeyRule
}

// ParseLimit reads the templates of a limit's rate, burst and capacity. It returns nil if all are empty.
func ParseLimit(rate, burst, capacity string) (*Limit, error) {
	if rate+burst+capacity == "" {
		return nil, nil
	}
	l := new(Limit)
	var errs [3]error
	l.rate, l.defaults.Rate, errs[0] = parsePart("rate", rate, algorithms.ParseRate)
	l.burst, l.defaults.Burst, errs[1] = parsePart("burst", burst, parseCount)
	l.capacity, l.defaults.Capacity, errs[2] = parsePart("capacity", capacity, parseCount)
	return l, cmp.Or(errs[:]...)
}

func parsePart[T any](name, text string, parse func(string) (T, error)) (t *template.Template, fallback T, err error) {
	if text == "" {
		return nil, fallback, nil
	}
	t, err = template.Parse(text, template.Text)
	if err == nil && (t.UsesMessage() || !t.UsesLookup()) {
		err = errors.New("only {lookup.…} can stand here, never a value from a message")
	}
	if err == nil {
		if text, none := t.RenderEntry(template.EmptyEntry); none == nil {
			fallback, err = parse(text)
		}
	}
	if err != nil {
		return nil, fallback, &algorithms.FieldError{Field: name, Cause: err.Error()}
	}
	return t, fallback, nil
}

func parseCount(text string) (int64, error) {
	n, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(text), ".0"), 10, 64)
	if err != nil || n < 1 {
		return 0, fmt.Errorf("%.40q is not a whole number above zero", text)
	}
	return n, nil
}

// Base returns c with the templates' defaults. A part without a default gets a small valid value, under
// which nothing is ever sent or judged, because an entry that lacks the part holds its line.
func (l *Limit) Base(c algorithms.Config) algorithms.Config {
	if l.rate != nil {
		c.Rate = cmp.Or(l.defaults.Rate, algorithms.Rate{Count: 1, Period: max(time.Second, 4*c.Margin)})
	}
	if l.burst != nil {
		c.Burst = max(l.defaults.Burst, 1)
	}
	if l.capacity != nil {
		c.Capacity = max(l.defaults.Capacity, 1)
	}
	return c
}

// Rule returns what an entry says. A part that falls back to its default is zero, so that an override
// in the file applies.
func (l *Limit) Rule(e *message.Entry) (rule budget.KeyRule, err error) {
	var errs [3]error
	rule.Rate, errs[0] = readPart("rate", l.rate, e, algorithms.ParseRate)
	rule.Burst, errs[1] = readPart("burst", l.burst, e, parseCount)
	rule.Capacity, errs[2] = readPart("capacity", l.capacity, e, parseCount)
	return rule, cmp.Or(errs[:]...)
}

func readPart[T any](name string, t *template.Template, e *message.Entry, parse func(string) (T, error)) (value T, err error) {
	if t == nil {
		return value, nil
	}
	given, err := t.ReadEntry(nil, e)
	if len(given) == 0 {
		return value, err
	}
	text, err := t.RenderEntry(e)
	if err == nil {
		value, err = parse(text)
	}
	if err != nil {
		return value, fmt.Errorf("%s: %w", name, err)
	}
	return value, nil
}
