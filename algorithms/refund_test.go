package algorithms

import (
	"testing"
	"time"
)

func TestARefundUndoesPartOfAChargeWhileItCounts(t *testing.T) {
	const start, second = Instant(1000 * time.Hour), Instant(time.Second)
	rate := Rate{Count: 100, Period: time.Minute}
	for _, c := range []Config{
		{Kind: LeakyBucket, Rate: rate}, {Kind: TokenBucket, Rate: rate, Burst: 100},
		{Kind: FixedWindow, Rate: rate}, {Kind: FixedWindow, Rate: rate, FromFirstMessage: true}, {Kind: SlidingWindow, Rate: rate},
	} {
		a, err := New(c)
		if err != nil {
			t.Fatal(err)
		}
		var refunded, exact State
		for s, first := range map[*State]int64{&refunded: 60, &exact: 20} {
			a.Charge(s, start, first)
			a.Charge(s, start+second, 30)
		}
		Refund(a, &refunded, start, 40, start+2*second)
		for _, cost := range []int64{1, 50, 51, 70, 71, 100} {
			if got, want := a.Next(&refunded, start+2*second, cost), a.Next(&exact, start+2*second, cost); got != want {
				t.Errorf("%+v: a cost of %d may leave at %d, want %d", c, cost, got, want)
			}
		}
		if c.isBucket() {
			continue
		}
		a.Charge(&refunded, start+90*second, 100)
		Refund(a, &refunded, start, 20, start+90*second)
		if a.Next(&refunded, start+90*second, 1) == start+90*second {
			t.Errorf("%+v: a refund went to a later window", c)
		}
	}
}
