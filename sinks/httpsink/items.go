package httpsink

import (
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/shaper"
)

// verdict is what the rules make of a reply.
type verdict struct {
	outcome shaper.Outcome
	// only lists the messages that outcome is for, in order. Nil means all of them.
	only []int
	// failures quotes the items that named those messages.
	failures []byte
}

// applyRules returns the verdict of the first rule that matches, if any does.
func applyRules(rules []rule, r *reply, messages []*shaper.Message) (verdict, bool) {
	itemsJudged := false
	for i := range rules {
		switch rule := &rules[i]; {
		case rule.Items == "" && rule.matches(r):
			return verdict{outcome: rule.Outcome}, true
		case rule.Items != "" && !itemsJudged && rule.coversStatus(r):
			itemsJudged = true
			if v, ok := applyItemRules(rules[i:], r, messages); ok {
				return v, true
			}
		}
	}
	return verdict{}, false
}

// byCaution orders outcomes by how well they keep a message. A call has one outcome, so where its
// items differ the most cautious stands for all of them. A later call then tells them apart.
var byCaution = []shaper.Outcome{shaper.Delivered, shaper.Dropped, shaper.Rejected, shaper.Failed, shaper.Outage, shaper.Throttled}

// applyItemRules gives each message the outcome of the first rule with Items that names it.
func applyItemRules(rules []rule, r *reply, messages []*shaper.Message) (v verdict, matched bool) {
	v.outcome = shaper.Delivered
	named := make([]bool, len(messages))
	// The messages that no item names count as delivered, so all failures must be accounted for.
	accounted := !r.truncated
	for i := range rules {
		rule := &rules[i]
		if rule.Items == "" || !rule.coversStatus(r) {
			continue
		}
		finder := messageFinder{rule: rule, messages: messages}
		items := rule.listIn(r)
		for position, item := range items {
			if !rule.matchesItem(item) {
				continue
			}
			matched = true
			indexes := finder.find(item, position, len(items))
			known := len(indexes) > 0
			indexes = slices.DeleteFunc(indexes, func(index int) bool { return named[index] })
			for _, index := range indexes {
				named[index] = true
			}
			if rule.Outcome == shaper.Delivered || known && len(indexes) == 0 {
				continue
			}
			accounted = accounted && known
			v.only = append(v.only, indexes...)
			if len(v.failures) < maxQuoted {
				v.failures = append(append(v.failures, item.Raw...), ' ')
			}
			if slices.Index(byCaution, rule.Outcome) > slices.Index(byCaution, v.outcome) {
				v.outcome = rule.Outcome
			}
		}
	}
	if !accounted {
		// A drop of the whole batch would discard messages that the rule did not mean.
		if v.outcome == shaper.Dropped {
			v.outcome = shaper.Rejected
		}
		return verdict{outcome: v.outcome}, matched
	}
	slices.Sort(v.only)
	v.only = slices.Compact(v.only)
	return v, matched
}

// coversStatus reports whether a rule with Items applies to r. A failure of the whole call usually
// stored nothing, so there the rule applies only if it lists the status.
func (r *rule) coversStatus(a *reply) bool {
	return slices.Contains(r.Status, a.status) || len(r.Status) == 0 && a.status/100 == 2
}

func (r *rule) listIn(a *reply) []gjson.Result {
	list := a.json()
	for _, step := range r.items {
		list = list.Get(step)
	}
	return list.Array()
}

func (r *rule) matchesItem(item gjson.Result) bool {
	switch {
	case item.Type == gjson.Null, !strings.Contains(item.Raw, r.BodyContains):
		return false
	case r.JSON == "":
		return true
	case r.Equals == nil:
		return r.path.any(item, func(value gjson.Result) bool {
			return value.Type != gjson.Null && value.Type != gjson.False && value.Raw != `""` && value.Raw != "{}"
		})
	}
	return r.path.any(item, r.equal)
}

// messageFinder finds the messages of one call that a rule's items name.
type messageFinder struct {
	rule     *rule
	messages []*shaper.Message
	byID     map[string][]int // filled at first use
}

// find returns the indexes of the messages that an item names, or nil if any of them is unknown.
// position is the item's own index in a list of the given length.
func (f *messageFinder) find(item gjson.Result, position, length int) (indexes []int) {
	if f.rule.ItemIndex == "" && f.rule.ItemID == "" {
		if length != len(f.messages) {
			return nil
		}
		return []int{position}
	}
	unknown := f.rule.itemKey.any(item, func(value gjson.Result) bool {
		found := f.lookUp(value)
		indexes = append(indexes, found...)
		return len(found) == 0
	})
	if unknown {
		return nil
	}
	return indexes
}

func (f *messageFinder) lookUp(value gjson.Result) []int {
	text := value.Raw
	if value.Type == gjson.String {
		text = value.Str
	}
	if f.rule.ItemIndex != "" {
		if index, err := strconv.Atoi(text); err == nil && index >= 0 && index < len(f.messages) {
			return []int{index}
		}
		return nil
	}
	if f.byID == nil {
		f.byID = map[string][]int{}
		for i, m := range f.messages {
			if id, err := f.rule.messageID.Render(m); err == nil {
				f.byID[id] = append(f.byID[id], i)
			}
		}
	}
	return f.byID[text]
}
