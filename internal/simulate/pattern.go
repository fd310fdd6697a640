package simulate

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/shaper"
)

// Pattern describes traffic. Each route gets all of it.
type Pattern struct {
	Start time.Time
	Flows []Flow
	// Keys is how many keys the messages take turns to have.
	Keys int
	// Values gives placeholders their values, by names such as "header.Tokens".
	Values map[string]string
}

// Flow is one part of a Pattern: burstSize messages at once, count times in each period.
type Flow struct {
	burstSize, count int64
	period           time.Duration
	at, duration     time.Duration
	key              string // empty for the Pattern's keys
}

// longestFlow bounds a flow's start, and its length.
const longestFlow = 10 * 366 * 24 * time.Hour

var (
	clauseWord = regexp.MustCompile(`(?i)\s+(at|for|every|key)\s+`)
	plainValue = regexp.MustCompile(`^[\w+@:=-]+$`)
)

// ParseSteady reads "RATE [for DURATION] [at DURATION] [key KEY]".
func ParseSteady(text string, lasts time.Duration) (Flow, error) {
	f := Flow{burstSize: 1, duration: lasts}
	first, err := f.readClauses(text)
	if err != nil {
		return f, err
	}
	if f.period != 0 {
		return f, errors.New(`"every" is for a burst`)
	}
	rate, err := algorithms.ParseRate(first)
	if err != nil {
		return f, err
	}
	f.count, f.period = rate.Count, cmp.Or(rate.Period, time.Duration(float64(rate.Count)/rate.PerSecond()*float64(time.Second)))
	return f, nil
}

// ParseBurst reads "COUNT [at DURATION] [every DURATION [for DURATION]] [key KEY]".
func ParseBurst(text string, lasts time.Duration) (Flow, error) {
	f := Flow{count: 1}
	first, err := f.readClauses(text)
	switch {
	case err != nil:
		return f, err
	case f.period == 0 && f.duration != 0:
		return f, errors.New(`a burst takes no time: add "every" to repeat it`)
	case f.period == 0:
		f.period, f.duration = 1, 1
	}
	f.duration = cmp.Or(f.duration, lasts)
	if !wholeNumber.MatchString(first) {
		return f, fmt.Errorf(`%q is not a number of messages: write 5000, or "5000 at 10s"`, first)
	}
	// A number that is too large becomes the largest, which Generate refuses.
	f.burstSize, _ = strconv.ParseInt(strings.NewReplacer(",", "", "_", "").Replace(first), 10, 64)
	return f, nil
}

var wholeNumber = regexp.MustCompile(`^[1-9](\d*|\d{0,2}([,_]\d{3})+)$`)

// readClauses applies the clauses of text, such as "at 10s", and returns what stands before the first of them.
func (f *Flow) readClauses(text string) (first string, err error) {
	values := clauseWord.Split(strings.TrimSpace(text), -1)
	for i, match := range clauseWord.FindAllStringSubmatch(strings.TrimSpace(text), -1) {
		word, value := strings.ToLower(match[1]), values[i+1]
		if word == "key" {
			f.key = value
			if !plainValue.MatchString(value) {
				return "", fmt.Errorf("the key %q can have only letters, digits and _ + @ : = -", value)
			}
			continue
		}
		d, err := algorithms.ParseDuration(value)
		switch {
		case err != nil:
			return "", fmt.Errorf("%s: %w", word, err)
		case d <= 0 && word != "at":
			return "", fmt.Errorf("%q needs a time above zero", word)
		}
		*map[string]*time.Duration{"at": &f.at, "for": &f.duration, "every": &f.period}[word] = d
	}
	return values[0], nil
}

// messages returns how many the flow publishes. It is a float, since it may be far too many.
func (f *Flow) messages() float64 {
	times := new(big.Int).Mul(big.NewInt(int64(f.duration)), big.NewInt(f.count))
	times.Add(times, big.NewInt(int64(f.period-1))).Div(times, big.NewInt(int64(f.period)))
	n, _ := times.Float64()
	return n * float64(f.burstSize)
}

// time returns when message n, from 0, is published. Gaps are rounded up to a nanosecond, so that
// traffic at a limit's own rate keeps to it.
func (f *Flow) time(n int64) time.Duration {
	return f.at + time.Duration(n/f.burstSize)*((f.period-1)/time.Duration(f.count)+1)
}

// Generate returns the pattern as traffic, in messages that each route's templates can use.
func (p Pattern) Generate(routes []shaper.Route) (*Traffic, error) {
	var total float64
	var counts []int64
	for _, f := range p.Flows {
		if f.at > longestFlow || f.duration > longestFlow {
			return nil, errors.New("a pattern must start within 10 years, and last no longer")
		}
		n := f.messages()
		total, counts = total+n, append(counts, int64(n))
	}
	if all := total * float64(len(routes)); all > maxMessages {
		return nil, fmt.Errorf("%w, and this pattern gives the routes %.0f", ErrTooMuch, all)
	}
	routes, values := withAnswers(routes, p.Values)
	makers, err := newMessageMakers(routes, values)
	if err != nil {
		return nil, err
	}
	for _, m := range makers {
		if strings.Contains(m.body, keyMark) && min(float64(p.Keys), total)*float64(m.size) > maxBytes {
			return nil, fmt.Errorf("%w, and each key needs a body of its own", ErrTooMuch)
		}
	}
	messages := func(yield func(int, *shaper.Message) bool) {
		done, turn := make([]int64, len(p.Flows)), 0
		for number := uint64(1); ; number++ {
			next, at := p.next(done, counts)
			if next < 0 {
				return
			}
			done[next]++
			key, published := p.Flows[next].key, p.Start.Add(at)
			for i, maker := range makers {
				m := maker.message(key, turn)
				m.Published, m.Sequence = published, number
				if !yield(i, m) {
					return
				}
			}
			if key == "" {
				turn = (turn + 1) % max(p.Keys, 1)
			}
		}
	}
	return &Traffic{routes: routes, start: p.Start, messages: messages, counts: slices.Repeat([]int{int(total)}, len(routes))}, nil
}

// next returns the flow that publishes next and when, or -1.
func (p Pattern) next(done, counts []int64) (flow int, at time.Duration) {
	flow = -1
	for i := range p.Flows {
		if t := p.Flows[i].time(done[i]); done[i] < counts[i] && (flow < 0 || t < at) {
			flow, at = i, t
		}
	}
	return flow, at
}
