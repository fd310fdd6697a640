package template

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/shaper/shaper/message"
)

// Number is a whole number that may depend on the message, such as a cost or a priority.
type Number struct {
	constant int64
	template *Template
}

// ParseNumber reads a number, or a template that gives one. Empty text means otherwise.
func ParseNumber(text string, otherwise int64) (Number, error) {
	if text == "" {
		return Number{constant: otherwise}, nil
	}
	t, err := Parse(text, Text)
	if err != nil {
		return Number{}, err
	}
	constant, ok := t.Constant()
	if !ok {
		return Number{template: t}, nil
	}
	n, err := wholeNumber(constant)
	return Number{constant: n}, err
}

// Varies reports whether the number depends on the message.
func (n Number) Varies() bool { return n.template != nil }

// Constant returns the number if it does not vary, and otherwise zero.
func (n Number) Constant() int64 { return n.constant }

// Of returns the number for one message.
func (n Number) Of(m *message.Message) (int64, error) {
	if n.template == nil {
		return n.constant, nil
	}
	text, err := n.template.Render(m)
	if err != nil {
		return 0, err
	}
	return wholeNumber(text)
}

// wholeNumber rounds a fraction away from zero, which for a cost is the safe side.
func wholeNumber(text string) (int64, error) {
	f, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, fmt.Errorf("%.40q is not a number", text)
	}
	const bound = 1 << 62
	if f < 0 {
		return int64(max(math.Floor(f), -bound)), nil
	}
	return int64(min(math.Ceil(f), bound)), nil
}
