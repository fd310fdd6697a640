package schedule

import (
	"fmt"

	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

// LookupKey returns the template of a message's key in the bucket. It is "{key}" only for a line's key
// that has several parts, and empty if the route has no lookup.
func (c *Classifier) LookupKey() string { return c.entryKey.keyText }

// setLookupKey works out how messages find their entries.
func (c *Classifier) setLookupKey() error {
	text := c.shape.LookupKey
	switch {
	case c.shape.Bucket == "":
		return nil
	case !c.shape.lookupByLine():
	case len(c.lineKeys) == 0:
		return fmt.Errorf("lookup: it needs a key, since the route has none: add one such as %q", "{subject.2}")
	case len(c.lineKeys) == 1:
		text = c.lineKeys[0]
	default:
		text = "{key}"
	}
	d, known, err := c.demandOf(budget.Limit{Key: text})
	if err != nil {
		return fmt.Errorf("lookup: %w", err)
	}
	if text == "{key}" {
		d.perLine = true
	} else if !known {
		d.slot = len(c.demands)
		c.demands = append(c.demands, d)
	}
	c.entryKey = d
	if constant, ok := d.key.Constant(); ok {
		return lookup.CheckKey(constant)
	}
	return nil
}

// lookupByLine reports whether the lookup's key is the line's by default.
func (s Shape) lookupByLine() bool { return s.LookupKey == "" || s.LookupKey == "{key}" }

// lookupSplitsLines reports whether the lookup has a key of its own that tells messages apart. A route
// without a key then has a line for each entry, so that a missing entry holds up no other.
func (s Shape) lookupSplitsLines() bool {
	t, err := template.Parse(s.LookupKey, template.Text)
	return s.Bucket != "" && err == nil && t.UsesMessage() && !t.UsesKey()
}

// checkLookupKey reports why no bucket could hold a message's entry.
func (c *Classifier) checkLookupKey(m *message.Message) (err error) {
	if c.entryKey.key == nil {
		return nil
	}
	key := m.Key
	if !c.entryKey.perLine {
		key, err = c.entryKey.key.Render(m)
	}
	if err == nil {
		err = lookup.CheckKey(key)
	}
	if err != nil {
		return fmt.Errorf("lookup: %w", err)
	}
	return nil
}

// EntryKey returns a classified message's key in the table.
func (c *Classifier) EntryKey(it *Item) string { return c.entryKey.of(it).key }
