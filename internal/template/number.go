package template

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shaper/shaper/message"
)

// Number is a whole number that may depend on the message, such as a cost or a priority. It is a sum,
// as in "{size}/4 + {json.max_tokens|1000}", or a template whose text is a number.
type Number struct {
	constant int64
	template *Template
	sum      sum
}

// digits matches the text around the placeholders of a template that spells out one number, as in
// "-{header.Rank}" or "{json.thousands}000".
var digits = regexp.MustCompile(`^\s*[-+]?[0-9.#]*([eE][-+]?[0-9#]+)?\s*$`)

// ParseNumber reads a Number. Empty text means otherwise.
func ParseNumber(text string, otherwise int64) (Number, error) {
	if text == "" {
		return Number{constant: otherwise}, nil
	}
	if answerField.MatchString(text) {
		return Number{}, errors.New("there is no answer yet when this is needed: only actual_cost can use {answer.…}")
	}
	t, err := Parse(text, Text)
	if err != nil {
		return Number{}, err
	}
	constant, isConstant := t.Constant()
	if isConstant && !strings.ContainsAny(constant, "+*/(") {
		f, err := parseFloat(constant)
		return Number{constant: roundAway(f)}, err
	}
	if !isConstant && digits.MatchString(t.outline("#")) {
		return Number{template: t}, nil
	}
	s, err := parseSum(t)
	if err != nil || !isConstant {
		return Number{sum: s}, err
	}
	n, err := s.whole(nil)
	return Number{constant: n}, err
}

// Varies reports whether the number depends on the message.
func (n Number) Varies() bool { return n.template != nil || n.sum != nil }

// Constant returns the number if it does not vary, and otherwise zero.
func (n Number) Constant() int64 { return n.constant }

// Of returns the number for one message.
func (n Number) Of(m *message.Message) (int64, error) {
	switch {
	case n.sum != nil:
		from := reading{Message: m}
		return n.sum.whole(func(p *part) (string, error) { return p.value(&from) })
	case n.template == nil:
		return n.constant, nil
	}
	text, err := n.template.Render(m)
	if err != nil {
		return 0, err
	}
	f, err := parseFloat(text)
	return roundAway(f), err
}

func parseFloat(text string) (float64, error) {
	f, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, fmt.Errorf("%.40q is not a number", text)
	}
	return f, nil
}

// largest bounds a Number, so that adding two cannot overflow.
const largest = 1 << 62

// roundAway rounds a fraction away from zero, which for a cost is the safe side.
func roundAway(f float64) int64 {
	if f < 0 {
		return int64(max(math.Floor(f), -largest))
	}
	return int64(min(math.Ceil(f), largest))
}

// sum is terms that are added up.
type sum []term

// term is a placeholder, or the largest or the smallest of some sums, or else 1; times a fraction.
type term struct {
	placeholder *part
	choices     []sum
	smallest    bool
	times, over float64
}

// whole adds the terms up, and rounds up. read gives a placeholder's text.
func (s sum) whole(read func(*part) (string, error)) (int64, error) {
	total, err := s.total(read)
	// Binary fractions are inexact: 30 times 0.1 must not be rounded up to 4.
	if nearest := math.Round(total); math.Abs(total-nearest) < 1e-9 {
		total = nearest
	}
	return roundAway(total), err
}

func (s sum) total(read func(*part) (string, error)) (total float64, err error) {
	for _, t := range s {
		value := 1.0
		if t.placeholder != nil {
			text, err := read(t.placeholder)
			if err != nil {
				return 0, err
			}
			// A negative term would hide the cost of the others.
			if value, err = parseFloat(text); err != nil || value < 0 {
				return 0, fmt.Errorf("%s is %.40q, which is not a number of zero or more", t.placeholder.field, text)
			}
		}
		for i, choice := range t.choices {
			other, err := choice.total(read)
			if err != nil {
				return 0, err
			}
			if i == 0 || other < value == t.smallest {
				value = other
			}
		}
		total += min(value, largest) * t.times / t.over
	}
	return total, nil
}

// token matches one piece of a sum, in which each placeholder has been replaced by #.
var token = regexp.MustCompile(`(?i)\d+(\.\d+)?|\.\d+|(max|min)\s*\(|\S`)

// maxTokens bounds a sum's length, and so its nesting.
const maxTokens = 200

var errSum = errors.New(`it is not a number or a sum such as "{json.a}/4 + {json.b|1000}": ` +
	"each term is a number, a placeholder, max(a, b) or min(a, b), perhaps times or divided by a number above zero")

// sumParser reads tokens from the front, and takes the next placeholder for each #.
type sumParser struct {
	tokens       []string
	placeholders []*part
	failed       bool
}

func parseSum(t *Template) (sum, error) {
	p := sumParser{tokens: token.FindAllString(t.outline("#"), -1)}
	if len(p.tokens) > maxTokens {
		return nil, fmt.Errorf("a sum can have at most %d numbers, placeholders and signs", maxTokens)
	}
	for i, piece := range t.parts {
		f := piece.field
		if f == nil {
			continue
		}
		if n, err := parseFloat(f.fallback); f.hasDefault && (err != nil || n < 0) {
			return nil, fmt.Errorf("the default of %s must be a number of zero or more", f)
		}
		p.placeholders = append(p.placeholders, &t.parts[i])
	}
	s := p.sum()
	if p.failed || len(p.tokens) > 0 {
		return nil, errSum
	}
	return s, nil
}

// take removes the next token if it is one of these.
func (p *sumParser) take(wanted ...string) bool {
	if len(p.tokens) == 0 || !slices.Contains(wanted, strings.ToLower(strings.Join(strings.Fields(p.tokens[0]), ""))) {
		return false
	}
	p.tokens = p.tokens[1:]
	return true
}

func (p *sumParser) sum() sum {
	s := sum{p.term()}
	for p.take("+") {
		s = append(s, p.term())
	}
	return s
}

func (p *sumParser) term() term {
	t := term{times: 1, over: 1}
	p.factor(&t)
	for {
		switch {
		case p.take("*"):
			p.factor(&t)
		case p.take("/"):
			t.over *= p.number()
			p.failed = p.failed || t.over == 0
		default:
			p.failed = p.failed || t.times > largest || t.over > largest
			return t
		}
	}
}

// factor multiplies t by a number, or gives t the one thing in it that varies.
func (p *sumParser) factor(t *term) {
	varies := t.placeholder != nil || t.choices != nil
	smallest := !varies && p.take("min(")
	switch {
	case smallest || !varies && p.take("max("):
		t.choices, t.smallest = []sum{p.sum()}, smallest
		for p.take(",") {
			t.choices = append(t.choices, p.sum())
		}
		p.failed = !p.take(")") || p.failed
	case !varies && len(p.placeholders) > 0 && p.take("#"):
		t.placeholder, p.placeholders = p.placeholders[0], p.placeholders[1:]
	default:
		t.times *= p.number()
	}
}

func (p *sumParser) number() float64 {
	if len(p.tokens) == 0 {
		p.failed = true
		return 1
	}
	text := p.tokens[0]
	n, err := parseFloat(text)
	// In "min({size}, 30,000)" the comma would start another choice, which is zero.
	p.tokens, p.failed = p.tokens[1:], p.failed || err != nil || len(text) > 1 && text[0] == '0' && text[1] != '.'
	return n
}
