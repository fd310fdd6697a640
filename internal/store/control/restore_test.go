package control

import (
	"testing"
	"time"
)

func TestALiftedOrderIsRememberedWhileTheBucketIsMissing(t *testing.T) {
	t.Parallel()
	known, stored := values{"route.sms": {Sequence: 4, Time: time.Now()}}, values{}
	if !new(Store).restore(t.Context(), known, stored) || stored["route.sms"] != known["route.sms"] {
		t.Fatalf("the marker was forgotten: %v", stored)
	}
}
