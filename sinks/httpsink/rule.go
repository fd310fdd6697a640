package httpsink

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/internal/jsonpath"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
)

// Rule gives an outcome to the calls that match all of its conditions. It needs at least one.
type Rule struct {
	// Status matches any of these codes.
	Status []int
	// BodyContains matches an answer with this text in it.
	BodyContains string
	// JSON is a dotted path into the answer, which matches if a value there is Equals: a string, a
	// bool, an int, an int64 or a float64. In an array, a step is an index, or else applies to every
	// element.
	JSON   string
	Equals any
	// Error matches a call that got no answer.
	Error Fault

	// Items is the dotted path of a list in the answer to a batch, or "." if the answer is the list.
	// The outcome is then only for the messages that its items name, and the others are delivered.
	// BodyContains and JSON look at each item. JSON with no Equals matches any value but null, false
	// and an empty one.
	Items string
	// ItemIndex is the path in an item of its message's index in the batch, counted from 0. Or ItemID
	// is the path of a value that equals the template MessageID for its message. The path "." is the
	// item itself. With neither, the list has one item for each message, in order.
	ItemIndex         string
	ItemID, MessageID string

	// Outcome is Delivered, Failed (a retry), Throttled, Outage, Rejected (a dead letter) or Dropped.
	Outcome shaper.Outcome
}

// Fault is why a call got no answer.
type Fault string

// The faults that a Rule can match.
const (
	// Timeout is a call that outlasted Sink.Timeout.
	Timeout Fault = "timeout"
	// Connection is a connection that broke during a call.
	Connection Fault = "connection"
)

// Validate reports why r can match nothing, or would match everything.
func (r Rule) Validate() error {
	_, err := r.compile()
	return err
}

// rule is a Rule with its paths and template parsed.
type rule struct {
	Rule

	path, items, itemKey jsonPath
	equals               gjson.Result
	messageID            *template.Template
}

func compileRules(rules []Rule) ([]rule, error) {
	compiled, errs := make([]rule, len(rules)), make([]error, len(rules))
	for i, r := range rules {
		if compiled[i], errs[i] = r.compile(); errs[i] != nil {
			errs[i] = fmt.Errorf("rule %d: %w", i+1, errs[i])
		}
	}
	return compiled, errors.Join(errs...)
}

func (r Rule) compile() (rule, error) {
	text, err := json.Marshal(r.Equals)
	equals := gjson.ParseBytes(text)
	readsAnswer := len(r.Status) > 0 || r.BodyContains != "" || r.JSON != "" || r.Items != ""
	messageID, idErr := template.Parse(r.MessageID, template.Text)
	path, pathErr := parsePath(r.JSON)
	items, itemsErr := parsePath(r.Items)
	itemKey, keyErr := parsePath(cmp.Or(r.ItemIndex, r.ItemID))
	switch {
	case pathErr != nil || itemsErr != nil || keyErr != nil:
		err = cmp.Or(pathErr, itemsErr, keyErr)
	case idErr != nil:
		err = fmt.Errorf("message_id: %w", idErr)
	case r.Items == "" && r.ItemIndex+r.ItemID != "":
		err = errors.New("item_index and item_id need items, the path of the list")
	case r.ItemIndex != "" && r.ItemID != "":
		err = errors.New("give item_index or item_id, not both")
	case (r.ItemID == "") != (r.MessageID == ""):
		err = errors.New("item_id and message_id go together")
	case r.Items != "" && r.ItemIndex+r.ItemID+r.JSON+r.BodyContains == "":
		err = errors.New("items needs item_index or item_id to name the failed messages, or json or body_contains to pick them out")
	case r.JSON == "" && r.Equals != nil, r.JSON != "" && r.Equals == nil && r.Items == "":
		err = errors.New("json and equals go together")
	case err != nil || equals.Type == gjson.JSON:
		err = errors.New("equals must be a string, a number or a boolean")
	case !readsAnswer && r.Error == "":
		err = errors.New("it needs a status, body_contains, json or error to match")
	case r.Error != "" && r.Error != Timeout && r.Error != Connection:
		err = errors.New("error must be timeout or connection")
	case readsAnswer && r.Error != "":
		err = errors.New("it can never match, since a call that ends in an error has no status or body")
	case slices.ContainsFunc(r.Status, func(status int) bool { return status < 100 || status > 999 }):
		err = errors.New("a status has three digits")
	case r.Outcome == shaper.Unusable || r.Outcome >= shaper.Unsent:
		err = errors.New("its outcome is not one that a rule can give")
	}
	return rule{Rule: r, path: path, items: items, itemKey: itemKey, equals: equals, messageID: messageID}, err
}

func (r *rule) matches(a *reply) bool {
	return r.Error == a.fault &&
		(len(r.Status) == 0 || slices.Contains(r.Status, a.status)) &&
		bytes.Contains(a.body, []byte(r.BodyContains)) &&
		(r.JSON == "" || r.path.any(a.json(), r.equal))
}

func (r *rule) equal(value gjson.Result) bool {
	if value.Type != r.equals.Type {
		return false
	}
	if value.Type == gjson.Number { // Int tells apart the long integers that a float64 cannot.
		return value.Num == r.equals.Num && value.Int() == r.equals.Int()
	}
	return value.Str == r.equals.Str
}

// jsonPath is the steps to values in an answer, each escaped for gjson.
type jsonPath []string

// parsePath reads a path. An empty one, or ".", leads to the value itself.
func parsePath(text string) (jsonPath, error) {
	if text == "" || text == "." {
		return nil, nil
	}
	path, err := jsonpath.Parse(text)
	return path.Escaped(), err
}

// any reports whether ok holds for a value at the path.
func (p jsonPath) any(value gjson.Result, ok func(gjson.Result) bool) (found bool) {
	step := func(value gjson.Result) bool {
		if len(p) == 0 {
			return value.Exists() && ok(value)
		}
		return value.Type == gjson.JSON && p[1:].any(value.Get(p[0]), ok)
	}
	if !value.IsArray() || p.startsWithIndex() {
		return step(value)
	}
	value.ForEach(func(_, element gjson.Result) bool {
		found = step(element)
		return !found
	})
	return found
}

func (p jsonPath) startsWithIndex() bool {
	if len(p) == 0 {
		return false
	}
	_, err := strconv.Atoi(p[0])
	return err == nil
}
