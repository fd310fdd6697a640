package sources

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shaper/shaper/internal/timer"
)

func TestQuestionIsRepeatedUntilItIsAnswered(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name                      string
		election, roundTrip, want time.Duration
		wantErr                   error
	}{
		{"a server that answers", 0, time.Millisecond, time.Millisecond, nil},
		{"an election", 1500 * time.Millisecond, time.Millisecond, 2001 * time.Millisecond, nil},
		{"a slow server", 0, 3500 * time.Millisecond, 3500 * time.Millisecond, nil},
		{"no leader", time.Hour, time.Millisecond, requestTimeout, context.DeadlineExceeded},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			err := askUntilAnswered(t.Context(), func(ctx context.Context) {
				if time.Since(start) < c.election {
					<-ctx.Done()
				}
				timer.Sleep(ctx, c.roundTrip)
			})
			if took := time.Since(start); took != c.want || !errors.Is(err, c.wantErr) {
				t.Errorf("%s: got %v after %v, want %v after %v", c.name, err, took, c.wantErr, c.want)
			}
		})
	}
}
