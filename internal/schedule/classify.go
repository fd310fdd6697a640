package schedule

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/stored"
	"github.com/shaper/shaper/internal/table"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

// Classifier works out a message's line, priority, budgets and costs. It is immutable, so that
// this work can be done off the scheduler's goroutine.
type Classifier struct {
	shape    Shape
	lineKey  []*template.Template // several are joined
	priority template.Number
	timing   timingRules
	lineKeys []string
	demands  []demand // the different ones that depend on the message
	entryKey demand   // finds the key of a message's lookup entry
}

// demand is how a message's need of one limit is found.
type demand struct {
	keyText, costText string
	slot              int                // in Item.needs, or -1 if the need is the same for every message
	key               *template.Template // nil for one budget
	cost              template.Number
	actual            *template.ActualCost // nil if the charge always stands
	perCall           bool                 // no cost was given, so a batch costs 1
	perLine           bool                 // each budget belongs to exactly one line
}

// NewClassifier parses a route's templates.
func NewClassifier(shape Shape, limits []budget.Limit) (*Classifier, error) {
	c := &Classifier{shape: shape}
	var err error
	c.priority, err = template.ParseNumber(shape.Priority, 0)
	if err != nil {
		return nil, fmt.Errorf("priority: %w", err)
	}
	c.timing, err = parseTimingRules(shape)
	if err != nil {
		return nil, err
	}
	c.lineKeys = c.keyTemplates(limits)
	for _, key := range c.lineKeys {
		t, err := template.Parse(key, template.Text)
		if err != nil {
			return nil, fmt.Errorf("key: %w", err)
		}
		c.lineKey = append(c.lineKey, t)
	}
	for _, l := range limits {
		d, known, err := c.demandOf(l)
		if err != nil {
			return nil, err
		}
		if !known {
			d.slot = len(c.demands)
			c.demands = append(c.demands, d)
		}
	}
	return c, c.setLookupKey()
}

// demandOf returns how a limit's need is found, and whether classified messages have what that takes.
func (c *Classifier) demandOf(l budget.Limit) (d demand, known bool, err error) {
	d = demand{keyText: l.Key, costText: l.Cost, perCall: l.Cost == "", perLine: !l.Shared && slices.Equal(c.lineKeys, []string{l.Key})}
	d.cost, err = template.ParseNumber(l.Cost, 1)
	if err != nil {
		return d, false, fmt.Errorf("cost: %w", err)
	}
	if d.cost.Constant() < 0 {
		return d, false, fmt.Errorf("cost: %s is negative", l.Cost)
	}
	if l.ActualCost != "" {
		d.actual, err = template.ParseActualCost(l.ActualCost)
		if err != nil {
			return d, false, fmt.Errorf("actual cost: %w", err)
		}
	}
	if l.Key != "" {
		d.key, err = template.Parse(l.Key, template.Text)
		if err != nil {
			return d, false, fmt.Errorf("key: %w", err)
		}
	}
	d.slot = slices.IndexFunc(c.demands, func(have demand) bool { return have.keyText == l.Key && have.costText == l.Cost })
	return d, d.slot >= 0 || !d.cost.Varies() && (d.key == nil || d.perLine), nil
}

// Serves reports whether messages that c has classified can be scheduled as other would have them,
// under other's limits.
func (c *Classifier) Serves(other *Classifier, limits []budget.Limit) bool {
	return c.shape == other.shape && slices.Equal(c.lineKeys, other.lineKeys) && !slices.ContainsFunc(limits, func(l budget.Limit) bool {
		_, known, _ := c.demandOf(l)
		return !known
	})
}

// keyTemplates returns the templates that together make a line's key.
func (c *Classifier) keyTemplates(limits []budget.Limit) []string {
	shape := c.shape
	if shape.Key != "" {
		return []string{shape.Key}
	}
	if shape.Ordered {
		return nil
	}
	var keys []string
	for _, l := range limits {
		if l.Key != "" && !slices.Contains(keys, l.Key) {
			keys = append(keys, l.Key)
		}
	}
	if shape.lookupSplitsLines() && !slices.Contains(keys, shape.LookupKey) {
		keys = append(keys, shape.LookupKey)
	}
	if keys == nil {
		// In a single line, no message could go ahead of one with a lower priority, or with closed hours.
		if c.priority.Varies() {
			keys = append(keys, shape.Priority)
		}
		if c.timing.timezone != nil {
			keys = append(keys, shape.Timezone)
		}
	}
	// Sorted, so that reordering the limits does not rename the lines.
	slices.Sort(keys)
	return keys
}

// Keyed reports whether the route can have more than one line.
func (c *Classifier) Keyed() bool { return len(c.lineKey) > 0 }

// Classify fills in what the scheduler needs of it. A message that the templates cannot use gets a
// Disposition.
func (c *Classifier) Classify(it *Item) {
	it.size = int32(it.Size())
	if err := c.classify(it); err != nil {
		it.Disposition = &Disposition{Reason: message.ReasonBadMessage, Detail: err.Error()}
	}
}

func (c *Classifier) classify(it *Item) error {
	m := &it.Message
	var err error
	m.Key, err = c.key(m)
	if err != nil {
		return fmt.Errorf("key: %w", err)
	}
	if c.timing.vary() {
		timing, err := c.timing.of(m)
		if err != nil {
			return err
		}
		it.timing = &timing
	}
	if err = c.checkLookupKey(m); err != nil {
		return err
	}
	priority, err := c.priority.Of(m)
	if err != nil {
		return fmt.Errorf("priority: %w", err)
	}
	it.priority = clampPriority(priority)
	it.needs = nil
	if len(c.demands) == 0 {
		return nil
	}
	it.needs = make([]need, len(c.demands))
	for i, d := range c.demands {
		n := &it.needs[i]
		if d.perLine {
			n.key = m.Key
		} else if d.key != nil {
			n.key, err = d.key.Render(m)
			if err != nil {
				return fmt.Errorf("key: %w", err)
			}
		}
		n.key = table.ShortKey(n.key)
		n.cost, err = d.cost.Of(m)
		if err != nil {
			return fmt.Errorf("cost: %w", err)
		}
		if n.cost < 0 {
			return fmt.Errorf("cost: %d is negative", n.cost)
		}
	}
	return nil
}

func clampPriority(p int64) int32 { return int32(min(max(p, math.MinInt32), math.MaxInt32)) }

// of returns what a message asks of the limit. One that the templates cannot use may ask nothing.
func (d *demand) of(it *Item) need {
	switch {
	case d.slot >= len(it.needs):
		return need{}
	case d.slot >= 0:
		return it.needs[d.slot]
	case d.perLine:
		return need{table.ShortKey(it.Key), d.cost.Constant()}
	}
	return need{cost: d.cost.Constant()}
}

var keyEscaper = strings.NewReplacer(`\`, `\\`, `/`, `\/`)

// key joins the parts of a line's key with "/", escaped so that different parts never join alike.
func (c *Classifier) key(m *message.Message) (string, error) {
	if len(c.lineKey) == 1 {
		return c.lineKey[0].Render(m)
	}
	var key strings.Builder
	for i, t := range c.lineKey {
		part, err := t.Render(m)
		if err != nil {
			return "", err
		}
		if i > 0 {
			key.WriteByte('/')
		}
		key.WriteString(keyEscaper.Replace(part))
	}
	return key.String(), nil
}

// Tag returns what the index of parked messages keeps of m. It agrees with Classify, also for a message that
// the templates cannot use, which is dead-lettered when it is read back.
func (c *Classifier) Tag(original *message.Message) stored.Tag {
	m := *original
	tag := stored.Tag{Sequence: m.Sequence, Published: m.Published.UnixNano(), Replay: m.Replay != nil, Size: m.Size()}
	key, err := c.key(&m)
	if err != nil {
		return tag
	}
	m.Key = key
	timing, _ := c.timing.of(&m)
	priority, _ := c.priority.Of(&m)
	tag.Key, tag.CollapseKey, tag.Due, tag.Priority = table.ShortKey(key), timing.collapseKey, int64(timing.due), clampPriority(priority)
	return tag
}

// Signature is a digest of the templates that Tag uses. It is not zero.
func (c *Classifier) Signature() uint64 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", append([]string{c.shape.Priority, c.shape.NotBefore, c.shape.Timezone, c.shape.CollapseKey}, c.lineKeys...)))
	return binary.BigEndian.Uint64(sum[:]) | 1
}
