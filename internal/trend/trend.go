// Package trend keeps the last hour of a route's traffic and backlog in memory, for the dashboard's
// charts. A route takes under 40 KiB, and the package has no clock. Start at [Recorder].
package trend

import (
	"slices"
	"time"

	"github.com/shaper/shaper/stats"
)

// RequestHeader makes a status request ask for a [stats.Trend] instead. Its value is a route's ID.
const RequestHeader = "Shaper-Trend"

const (
	// Step is the least time between two points.
	Step = 5 * time.Second
	kept = time.Hour
)

// Recorder turns readings of a route's counters into points. The zero Recorder is ready. It is not safe
// for concurrent use.
type Recorder struct {
	points []stats.Point
	// since is when the counters had the values in and out. It is zero before the first reading of a run.
	since   time.Time
	in, out uint64
}

// Restart says that the next reading is the first of a new run, whose counters start afresh.
func (r *Recorder) Restart() { r.since = time.Time{} }

// Observe takes a reading: how many messages have been published and sent, and how many wait.
func (r *Recorder) Observe(now time.Time, in, out uint64, backlog int64) {
	if !r.since.IsZero() {
		elapsed := now.Sub(r.since)
		if elapsed < Step {
			return
		}
		// The count of published messages falls when a stream removes some that were not yet read.
		perSecond := func(from, to uint64) float32 { return float32(float64(max(to, from)-from) / elapsed.Seconds()) }
		point := stats.Point{UnixMilli: now.UnixMilli(), RateIn: perSecond(r.in, in), RateOut: perSecond(r.out, out), Backlog: backlog}
		r.points = append(r.recent(now), point)
	}
	r.since, r.in, r.out = now, in, out
}

// Points returns a copy of the last hour's points, oldest first.
func (r *Recorder) Points(now time.Time) []stats.Point { return slices.Clone(r.recent(now)) }

func (r *Recorder) recent(now time.Time) []stats.Point {
	points, oldest := r.points, now.Add(-kept).UnixMilli()
	for len(points) > 0 && points[0].UnixMilli < oldest {
		points = points[1:]
	}
	return points
}
