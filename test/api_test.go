package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// api is the receiver that a test's routes call.
type api struct {
	*testkit.Receiver
	t *testing.T
}

type call = testkit.Call

func newAPI(t *testing.T) *api { return &api{testkit.StartReceiver(t), t} }

// fill replaces $API in a file with the API's URL.
func (a *api) fill(file string) string { return strings.ReplaceAll(file, "$API", a.URL) }

// await returns all calls, once there are at least count.
func (a *api) await(count int) []call {
	a.t.Helper()
	natstest.Until(a.t, fmt.Sprint(count, " calls"), func() bool { return len(a.Calls()) >= count })
	return a.Calls()
}
