package schedule

import (
	"fmt"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

func TestACollapseSeesMoreKeysThanTheSourceHasOut(t *testing.T) {
	for _, lineKey := range []string{"", "{subject}"} {
		r := newRig(t, Shape{CollapseKey: "{subject}", Key: lineKey}, policyOf(leaky("100/s")))
		r.window = 128
		r.publishOver(3000, 9000)
		r.run(2 * time.Minute)
		wantBetween(t, fmt.Sprintf("calls with the key %q", lineKey), len(r.sent), 3000, 3030)
	}
}

func TestAFloodThatFallsDueOnManyKeysStaysParked(t *testing.T) {
	r := newRig(t, Shape{NotBefore: delayed.NotBefore, Key: "{subject}"}, policyOf(leaky("100/s")))
	r.window = 256
	body := make([]byte, 20<<10)
	for i := range 10_000 {
		m := r.message(fmt.Sprint("k", i), "At", "2m")
		m.Body = body
		r.unread = append(r.unread, m)
	}
	r.idle(121 * time.Second)
	wantBetween(t, "weight in memory", r.route.parked.weight, 0, 2*mostRoom)
	r.run(99 * time.Second)
	want(t, "calls", len(r.sent), 10_000)
}

func TestAReloadReachesMessagesThatWaitForATime(t *testing.T) {
	policy := policyOf()
	policy.CollapseWait, policy.CollapseLongest = time.Hour, time.Hour
	r := newRig(t, byDocument, policy)
	r.publish("a", 1)
	r.run(time.Second)
	r.change(func(p *Policy) { p.CollapseWait = 5 * time.Second })
	r.run(time.Minute)
	wantAll(t, "calls after a shorter wait", r.times(""), []time.Duration{5 * time.Second})

	policy = policyOf()
	policy.Backoff = time.Minute
	r = newRig(t, Shape{}, policy)
	r.answer = func(sent) message.Answer { return failed }
	r.publish("a", 1)
	r.run(time.Second)
	r.change(func(p *Policy) { p.MaxWait = 5 * time.Second })
	r.run(5 * time.Second)
	want(t, "expired in its backoff", r.count(message.ReasonExpired), 1)
}

func TestABacklogIsOldAgainOnceAReloadHasOpenedTheHours(t *testing.T) {
	for _, zone := range []string{"UTC", "{header.Zone|UTC}"} {
		policy := policyOf(leaky("1/h"))
		policy.Hours = opening(t, "09:00-10:00")
		r := newRig(t, Shape{Timezone: zone}, policy)
		r.publish("a", 2)
		r.run(time.Minute)
		r.change(func(p *Policy) { p.Hours = opening(t) })
		r.run(10 * time.Minute)
		want(t, "oldest in "+zone, r.route.Report(r.now).Oldest, 10*time.Minute)
	}
}

func TestARestartKeepsScheduledMessagesInTheirPlacesAmongOthers(t *testing.T) {
	r := newRig(t, Shape{NotBefore: delayed.NotBefore, Ordered: true}, policyOf())
	r.window = 100
	r.change(func(p *Policy) { p.Paused = true })
	r.publish("a", 1, "At", "3s")
	for range 2 {
		r.publish("a", 1)
		r.run(5 * time.Second)
	}
	r.policy.Paused = false
	r.crash()
	r.run(time.Second)
	wantAll(t, "order", r.order(), []uint64{2, 1, 3})
}

func TestAProbeThatHangsDoesNotKeepTheRouteClosed(t *testing.T) {
	r := newRig(t, bySubject, adaptive(leaky("10/s", keyed)))
	r.answer = when(func(s sent) bool { return s.at == 0 }, message.Answer{Outcome: message.Outage, WholeRoute: true})
	r.callTime = func(s sent) time.Duration {
		if s.at > 0 && s.key == "hangs" {
			return time.Minute
		}
		return ms
	}
	r.publish("hangs", 1)
	r.run(3 * time.Second)
	r.publish("sound", 1)
	r.run(time.Second)
	want(t, "calls of the key that hangs", len(r.times("hangs")), 2)
	wantAll(t, "calls of the other", r.times("sound"), []time.Duration{3 * time.Second})
}
