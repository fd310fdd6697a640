package send

import (
	"time"

	"github.com/shaper/shaper/stats"
)

// The rate is measured over the last paceWindow, or over the last paceItems if they took longer. That is
// long enough to even out an API's pauses and a window's bursts.
const (
	paceWindow = 20 * time.Second
	paceItems  = 10
)

// pace measures how fast items are being settled.
type pace struct {
	// samples has the moments at which the count changed, oldest first.
	samples []sample
}

type sample struct {
	at      time.Time
	settled int64
}

// estimate fills in a Progress's PerSecond and Left.
func (m *pace) estimate(p *Progress, now time.Time) {
	settled := p.Settled()
	if n := len(m.samples); settled > p.Earlier && (n == 0 || m.samples[n-1].settled != settled) {
		m.samples = append(m.samples, sample{now, settled})
	}
	for len(m.samples) > 1 && now.Sub(m.samples[1].at) > paceWindow && settled-m.samples[1].settled >= paceItems {
		m.samples = m.samples[1:]
	}
	if len(m.samples) < 2 || now.Sub(m.samples[0].at) < time.Second {
		return
	}
	p.PerSecond = float64(settled-m.samples[0].settled) / now.Sub(m.samples[0].at).Seconds()
	if p.Total < 0 {
		return
	}
	seconds := float64(p.Total-settled) / p.PerSecond
	// Only the worker knows that a limit with a long period will slow the job down later.
	if drain := p.Route.DrainSeconds; drain != nil && p.Route.State != stats.StateThrottled {
		seconds = max(seconds, *drain)
	}
	const year = 365 * 24 * 3600
	p.Left = time.Duration(min(seconds+1, 100*year)) * time.Second
}
