package schedule

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/message"
)

var populations = flag.Int("populations", 40, "how many populations of tenants to draw")

// behaviour is how the receiver treats one tenant until healsAt.
type behaviour string

const (
	sound         behaviour = "sound"
	slow          behaviour = "slow"
	overloaded    behaviour = "overloaded"
	hanging       behaviour = "hanging"
	failing       behaviour = "failing"
	unreachable   behaviour = "unreachable"
	longHint      behaviour = "throttling for an hour"
	shortHint     behaviour = "throttling for seconds"
	noHint        behaviour = "throttling with no hint"
	scatteredBad  behaviour = "with scattered bad messages"
	adjacentBad   behaviour = "with adjacent bad messages"
	alwaysRefused behaviour = "with messages that are always throttled"
)

var behaviours = []behaviour{
	sound, slow, overloaded, hanging, failing, unreachable, longHint, shortHint, noHint, scatteredBad, adjacentBad, alwaysRefused,
}

const (
	callTimeout = time.Minute
	// The share of the rate is measured from settledAt to measuredTo. If the whole API goes down, it does
	// so after that. Traffic ends, and all trouble but bad messages does, at healsAt.
	settledAt, measuredTo, healsAt = 40 * time.Second, 100 * time.Second, 200 * time.Second
)

type tenant struct {
	number    int
	key       string
	behaviour behaviour
	published int
	// busyUntil is when an overloaded tenant's receiver has worked off its queue.
	busyUntil time.Duration
}

// population is tenants behind one route, each with a limit of its own.
type population struct {
	*rig
	tenants map[string]*tenant
	order   []*tenant
	bad     map[uint64]bool
	rate    int // calls a second for each tenant
	batch   int
	live    bool
	// wholeAPI is what every call gets from measuredTo to healsAt, unless it is Delivered.
	wholeAPI message.Answer
}

func oneOf[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

func drawPopulation(t *testing.T, random *rand.Rand) *population {
	p := &population{
		tenants: map[string]*tenant{}, bad: map[uint64]bool{}, rate: oneOf(random, 1, 4, 10), batch: oneOf(random, 1, 1, 1, 3),
		live: random.IntN(2) == 0,
		wholeAPI: oneOf(random, message.Answer{Outcome: message.Delivered}, message.Answer{Outcome: message.Delivered},
			message.Answer{Outcome: message.Failed}, message.Answer{Outcome: message.Outage, WholeRoute: true},
			message.Answer{Outcome: message.Throttled, Wait: 20 * time.Second}),
	}
	shape, limit := Shape{Ordered: random.IntN(4) == 0}, leaky(fmt.Sprint(p.rate, "/s"))
	limit.Config.Margin = 2 * ms // This is as much as a leaky bucket catches up by.
	if random.IntN(5) == 0 {
		p.add(oneOf(random, behaviours...), 1)
	} else {
		shape.Key, limit.Key = "{subject}", "{subject}"
		p.add(sound, oneOf(random, 1, 3, 12))
		for range 1 + random.IntN(3) {
			p.add(oneOf(random, behaviours...), oneOf(random, 1, 3, 25))
		}
	}
	switch random.IntN(3) {
	case 0:
		slices.Reverse(p.order)
	case 1:
		random.Shuffle(len(p.order), func(i, j int) { p.order[i], p.order[j] = p.order[j], p.order[i] })
	}
	policy := adaptive(limit)
	policy.BatchSize, policy.BatchWait = p.batch, 100*ms
	p.rig = newRig(t, shape, policy)
	p.window, p.answer, p.callTime = oneOf(random, 1024, 4096), p.answerOf, p.timeOf
	return p
}

func (p *population) add(b behaviour, n int) {
	for range n {
		t := &tenant{number: len(p.order), key: fmt.Sprint("t", len(p.order)), behaviour: b}
		p.tenants[t.key], p.order = t, append(p.order, t)
	}
}

func (p *population) String() string {
	counts := map[behaviour]int{}
	for _, t := range p.order {
		counts[t.behaviour]++
	}
	return fmt.Sprintf("%v at %d/s; %+v, batches of %d, live %t, window %d; the whole API: %d",
		counts, p.rate, p.shape, p.batch, p.live, p.window, p.wholeAPI.Outcome)
}

func (p *population) tenantsThatAre(these ...behaviour) (n int) {
	for _, t := range p.order {
		if slices.Contains(these, t.behaviour) {
			n++
		}
	}
	return n
}

func (p *population) tenantOf(s sent) *tenant {
	if p.shape.Key == "" {
		return p.order[0]
	}
	return p.tenants[s.key]
}

func (p *population) wholeAPIDown(at time.Duration) bool {
	return p.wholeAPI.Outcome != message.Delivered && at >= measuredTo && at < healsAt
}

func (p *population) answerOf(s sent) message.Answer {
	b := p.tenantOf(s).behaviour
	switch bad := slices.ContainsFunc(s.sequences, func(sequence uint64) bool { return p.bad[sequence] }); {
	case p.wholeAPIDown(s.at):
		return p.wholeAPI
	case bad && b == alwaysRefused:
		return message.Answer{Outcome: message.Throttled}
	case bad:
		return message.Answer{Outcome: message.Failed}
	case s.at >= healsAt:
	case b == hanging || b == failing:
		return message.Answer{Outcome: message.Failed}
	case b == unreachable:
		return message.Answer{Outcome: message.Outage}
	case b == longHint:
		return message.Answer{Outcome: message.Throttled, Wait: time.Hour}
	case b == shortHint:
		return message.Answer{Outcome: message.Throttled, Wait: 5 * time.Second}
	case b == noHint:
		return message.Answer{Outcome: message.Throttled}
	}
	return message.Answer{Outcome: message.Delivered}
}

func (p *population) timeOf(s sent) time.Duration {
	switch t := p.tenantOf(s); {
	case s.at >= healsAt || p.wholeAPIDown(s.at):
	case t.behaviour == hanging:
		return callTimeout
	case t.behaviour == slow:
		return 3 * time.Second
	case t.behaviour == overloaded:
		t.busyUntil = max(t.busyUntil, s.at) + 500*ms
		return t.busyUntil - s.at
	}
	return 20 * ms
}

// publishSeconds publishes what a tenant's limit allows in so many seconds. The first and the last
// messages are sound, since nothing tells bad ones with no others behind them from an outage.
func (p *population) publishSeconds(t *tenant, seconds int) {
	for range seconds * p.rate * p.batch {
		t.published++
		n, perSecond := t.published, p.rate*p.batch
		switch t.behaviour {
		case scatteredBad:
			p.bad[p.sequence+1] = n%20 == t.number%20 && n > 1 && n < 90*perSecond
		case adjacentBad:
			// An ordered line cannot get past five bad calls in a row.
			p.bad[p.sequence+1] = n > 5*perSecond && (n <= 5*perSecond+3 || n <= 15*perSecond && !p.shape.Ordered)
		case alwaysRefused:
			p.bad[p.sequence+1] = n >= 2 && n <= 4
		default:
		}
		p.publish(t.key, 1)
	}
}

func (p *population) play() {
	seconds, step := int(healsAt/time.Second), 1
	if !p.live {
		step = seconds
	}
	for range seconds / step {
		for _, t := range p.order {
			p.publishSeconds(t, step)
		}
		p.run(time.Duration(step) * time.Second)
	}
	for waited := 0; waited < 120 && len(p.ended) < int(p.sequence); waited++ {
		p.run(time.Minute)
	}
}

func between(times []time.Duration, from, to time.Duration) int {
	first, _ := slices.BinarySearch(times, from)
	last, _ := slices.BinarySearch(times, to)
	return last - first
}

func (p *population) checkTenant(t *testing.T, tn *tenant, times []time.Duration, deadLetters int) {
	what := fmt.Sprintf("%s (%s): ", tn.key, tn.behaviour)
	wantBetween(t, what+"the busiest second", peak(times, time.Second), 0, p.rate)
	from := settledAt
	if p.tenantsThatAre(longHint, shortHint, noHint, alwaysRefused) >= 10 {
		// Ten trials that are told to wait look like the account's own limit, and later ones come seldom.
		from = max(from, times[0]+time.Second)
	}
	// One call may fall just outside.
	share := min(float64(between(times, from, measuredTo)+1)/float64(p.rate)/max(measuredTo-from, 1).Seconds(), 1)
	switch tn.behaviour {
	case sound:
		wantBetween(t, what+"share of its rate", share, 0.97, 1)
	case slow, scatteredBad, adjacentBad, alwaysRefused:
		if !p.shape.Ordered {
			wantBetween(t, what+"share of its rate", share, 0.97, 1)
		}
	case hanging, failing, unreachable, longHint, shortHint, noHint:
		// The first few messages of an ordered line each use their attempts before an outage is known.
		wantBetween(t, what+"calls in the last 100 s of its trouble", between(times, measuredTo, healsAt), 0, 21)
	case overloaded:
	}
	if !p.shape.Ordered {
		want(t, what+"sound messages that were dead-lettered", deadLetters, 0)
	} else {
		wantBetween(t, what+"sound messages that were dead-lettered", deadLetters, 0, 4*p.batch)
	}
}

func (p *population) check(t *testing.T) {
	want(t, "messages that ended", len(p.ended), int(p.sequence))
	times, deadLetters := map[*tenant][]time.Duration{}, map[string]int{}
	sharedABadCall := map[uint64]bool{}
	for _, s := range p.sent {
		times[p.tenantOf(s)] = append(times[p.tenantOf(s)], s.at)
		if slices.ContainsFunc(s.sequences, func(sequence uint64) bool { return p.bad[sequence] }) {
			for _, sequence := range s.sequences {
				sharedABadCall[sequence] = true
			}
		}
	}
	for _, it := range p.ended {
		if it.Disposition != nil && !sharedABadCall[it.Sequence] {
			deadLetters[it.Subject]++
		}
	}
	for _, tn := range p.order {
		p.checkTenant(t, tn, times[tn], deadLetters[tn.key])
	}
	if p.wholeAPI.Outcome != message.Delivered {
		// Each line gets one trial, and then one probe goes at a time. It takes three lines to show that
		// the trouble is not their own, and fewer each have an outage.
		most := len(p.order) + 15
		if p.tenantsThatAre(sound) < 3 {
			most += 21 * len(p.order)
		}
		wantBetween(t, "calls while the whole API is down", between(p.times(""), measuredTo+10*time.Second, healsAt), 0, most)
	}
}

func TestEachTenantGetsItsRateWhateverTheOthersReceiversDo(t *testing.T) {
	for seed := range uint64(*populations) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			p := drawPopulation(t, rand.New(rand.NewPCG(seed, 0)))
			p.play()
			p.check(t)
			if t.Failed() {
				t.Log(p)
			}
		})
	}
}

func TestAThousandSoundTenantsBesideAThousandBroken(t *testing.T) {
	for _, b := range []behaviour{hanging, failing} {
		t.Run(string(b), func(t *testing.T) {
			t.Parallel()
			p := &population{tenants: map[string]*tenant{}, rate: 1, batch: 1, wholeAPI: message.Answer{Outcome: message.Delivered}}
			p.add(b, 1000)
			p.add(sound, 1000)
			p.rig = newRig(t, bySubject, adaptive(leaky("1/s", keyed)))
			p.answer, p.callTime = p.answerOf, p.timeOf
			for _, tn := range p.order {
				p.publishSeconds(tn, 150)
			}
			p.run(150 * time.Second)
			var delivered []time.Duration
			for _, s := range p.sent {
				if p.tenantOf(s).behaviour == sound {
					delivered = append(delivered, s.at)
				}
			}
			// This takes in the first timeouts, and the calls that follow them.
			share := float64(between(delivered, 10*time.Second, 150*time.Second)) / 140_000
			t.Logf("the sound tenants got %.1f%% of their rate, and %.1f%% counting the start", 100*share, float64(len(delivered))/1500)
			wantBetween(t, "their share", share, 0.97, 1)
		})
	}
}
