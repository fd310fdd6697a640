package template

import (
	"bytes"
	"cmp"
	"errors"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/message"
)

// ActualCost is a sum of values from a receiver's answer, such as "{answer.usage.total_tokens}".
type ActualCost struct {
	text  string
	sum   sum
	paths []string
}

// answerField matches the start of a placeholder that reads the answer.
var answerField = regexp.MustCompile(`\{answer[.\[]`)

// ParseActualCost reads a sum in which every placeholder is {answer.path}.
func ParseActualCost(text string) (*ActualCost, error) {
	const example = "a field of the answer's body, such as {answer.usage.total_tokens}"
	if n := strings.Count(text, "{"); n == 0 || n != len(answerField.FindAllString(text, -1)) {
		return nil, errors.New("it needs a placeholder, and each must be " + example)
	}
	// A field of an answer is written as a field of a message is.
	t, err := Parse(strings.ReplaceAll(text, "{answer", "{json"), Text)
	c := &ActualCost{text: text}
	if err == nil {
		c.sum, err = parseSum(t)
	}
	if err != nil {
		return nil, errors.New(strings.ReplaceAll(err.Error(), "{json", "{answer"))
	}
	for _, p := range t.parts {
		if p.field != nil {
			c.paths = append(c.paths, p.field.path)
		}
	}
	return c, nil
}

// String returns the text that c was parsed from.
func (c *ActualCost) String() string { return c.text }

// maxDocument bounds the memory for one JSON value or one event. With a larger one, the cost is unknown.
const maxDocument = 16 << 20

// AnswerReader picks the fields that some costs need out of an answer's body, as the body is written
// to it in pieces of any size. The body may be one JSON value, server-sent events, or JSON Lines. In
// a stream, the last value of each field counts, and only the current event is held in memory.
//
// Write the whole body, and then call Costs.
type AnswerReader struct {
	costs  []*ActualCost
	values map[string]string // by path; empty until a value is seen

	started bool // the first line that is not blank has been seen
	events  bool // the body is server-sent events
	// document is the JSON so far, and then from lineStart the line that is being read.
	document  []byte
	lineStart int
	afterCR   bool
	skipped   bool // a document was too large, so the last values are unknown
}

// NewAnswerReader returns a reader of the fields that the costs need.
func NewAnswerReader(costs ...*ActualCost) *AnswerReader {
	r := &AnswerReader{costs: costs, values: map[string]string{}}
	for _, c := range costs {
		for _, path := range c.paths {
			r.values[path] = ""
		}
	}
	return r
}

// Write takes the next piece of the body. It never fails.
func (r *AnswerReader) Write(piece []byte) (int, error) {
	for rest := piece; len(rest) > 0 && !r.skipped; {
		if r.afterCR && rest[0] == '\n' {
			rest, r.afterCR = rest[1:], false
			continue
		}
		end := bytes.IndexAny(rest, "\r\n")
		if end < 0 {
			end = len(rest)
		}
		if len(r.document)+end > maxDocument {
			r.document, r.lineStart, r.skipped = nil, 0, true
			break
		}
		r.document, r.afterCR = append(r.document, rest[:end]...), false
		if end == len(rest) {
			break
		}
		r.endLine()
		rest, r.afterCR = rest[end+1:], rest[end] == '\r'
	}
	return len(piece), nil
}

func (r *AnswerReader) endLine() {
	line := r.document[r.lineStart:]
	if !r.started {
		line = bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\ufeff")))
		r.started = len(line) > 0
		r.events = r.started && line[0] != '{' && line[0] != '['
	}
	blank, alone := len(line) == 0, r.lineStart == 0
	if r.events {
		var isData bool
		if line, isData = bytes.CutPrefix(line, []byte("data:")); !isData {
			line = nil
		}
	}
	r.document = append(r.document[:r.lineStart], line...)
	r.lineStart = len(r.document)
	// A blank line ends an event, and a line that is whole by itself is one of JSON Lines.
	if r.events && blank || !r.events && alone && CheckJSON(r.document) == nil {
		r.endDocument()
	}
}

func (r *AnswerReader) endDocument() {
	if CheckJSON(r.document) == nil {
		for path := range r.values {
			if value := gjson.GetBytes(r.document, path); value.Type != gjson.Null {
				r.values[path] = value.String()
			}
		}
	}
	r.document, r.lineStart = r.document[:0], 0
}

// Costs ends the body, and returns the costs that it gives. A cost is left out if it lacks a value that
// has no default, or has a value that is no count. Do not call it for a body that was cut short, whose
// last values are unknown.
func (r *AnswerReader) Costs() (costs []message.Cost) {
	if r.skipped {
		return nil
	}
	r.endLine()
	r.endDocument()
	read := func(p *part) (string, error) { return cmp.Or(r.values[p.field.path], p.field.fallback), nil }
	for _, c := range r.costs {
		if value, err := c.sum.whole(read); err == nil {
			costs = append(costs, message.Cost{Template: c.text, Value: value})
		}
	}
	return costs
}
