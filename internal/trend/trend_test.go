package trend_test

import (
	"slices"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/trend"
	"github.com/shaper/shaper/stats"
)

func TestAnHourIsKept(t *testing.T) {
	t.Parallel()
	var r trend.Recorder
	for s := range uint64(7201) {
		r.Observe(time.Unix(int64(s), 0), 30*s, 10*s, 20*int64(s))
	}
	points := r.Points(time.Unix(7200, 0))
	if want := (stats.Point{UnixMilli: 3600_000, RateIn: 30, RateOut: 10, Backlog: 72_000}); len(points) != 721 || points[0] != want {
		t.Errorf("%d points, from %+v", len(points), points[0])
	}
	if late := r.Points(time.Unix(11_000, 0)); len(late) > 0 {
		t.Errorf("an hour after the last reading: %v", late)
	}
}

func TestNoRateSpansTwoRunsOrIsNegative(t *testing.T) {
	t.Parallel()
	var r trend.Recorder
	r.Observe(time.Unix(0, 0), 1000, 1000, 0)
	r.Restart()
	r.Observe(time.Unix(60, 0), 9000, 0, 8000)
	r.Observe(time.Unix(65, 0), 8000, 50, 6950)
	want := []stats.Point{{UnixMilli: 65_000, RateOut: 10, Backlog: 6950}}
	if got := r.Points(time.Unix(65, 0)); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}
