//go:build linux

package fault

import "time"

// neverEarly requires that no call comes before its message is due. The workers, the servers and the
// receiver share one clock, so nothing is forgiven.
func neverEarly(c *checker, messages []message) {
	for _, m := range messages {
		if call, called := c.firstCall[m.ID]; called && call.At < m.Due {
			c.violate("early", "%s: %+v came before %v", m.line(), call, m.Due)
		}
	}
}

// zones has the time zone of each key of a route with hours. They are an odd number of minutes
// apart, so the two keys' even minutes take turns.
var zones = map[string]struct {
	name   string
	offset time.Duration
}{
	"india": {"Asia/Kolkata", 5*time.Hour + 30*time.Minute},
	"nepal": {"Asia/Kathmandu", 5*time.Hour + 45*time.Minute},
}

// inEvenMinutes requires that calls start only in the even minutes of their key's zone.
func inEvenMinutes(c *checker, messages []message) {
	if len(messages) == 0 {
		return
	}
	for _, call := range c.Calls {
		m := c.Offered[call.ID]
		if m.Route != messages[0].Route || call.At >= c.Raised {
			continue
		}
		started := call.At
		if thaw, thawed := c.thawedBefore(call); thawed {
			started = thaw.From
		}
		open := func(at time.Duration) bool { return c.Start.Add(at+zones[m.Key].offset).UTC().Minute()%2 == 0 }
		if !open(call.At) && !open(started-c.late) {
			c.violate("hours", "%s: %+v came at %v", m.line(), call, c.Start.Add(call.At).UTC())
		}
	}
}

// lastIsSentLast requires that each key's last message is delivered, that no call for an older message
// of the key comes after its last call, and that no message is a dead letter.
func lastIsSentLast(c *checker, messages []message) {
	stored, newest := map[int]message{}, map[string]message{}
	for _, m := range messages {
		stored[m.ID], newest[m.Key] = m, m
		if reason, dead := c.Dead[m.ID]; dead {
			c.violate("dead letter", "%+v, as %s", m, reason)
		}
		if _, delivered := c.delivery[m.ID]; !delivered {
			c.superseded++
		}
	}
	lastCall := map[string]call{}
	for _, call := range c.Calls {
		m, ours := stored[call.ID]
		if _, thawed := c.thawedBefore(call); ours && (!thawed || m == newest[m.Key]) {
			lastCall[m.Key] = call
		}
	}
	for key, m := range newest {
		if _, delivered := c.delivery[m.ID]; !delivered {
			c.violate("lost", "%+v is the last of its key", m)
		} else if lastCall[key].ID != m.ID {
			c.violate("stale", "%s: %+v came after the key's last message, %d", m.line(), lastCall[key], m.ID)
		}
	}
}
