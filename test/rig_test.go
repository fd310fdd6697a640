package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natstest"
)

// rig is what most tests need: a server with the stream JOBS on jobs.>, and an API.
type rig struct {
	t    *testing.T
	nats *natstest.Server
	nc   *nats.Conn
	js   jetstream.JetStream
	api  *api
}

func newRig(t *testing.T, changes ...func(*server.Options)) *rig {
	t.Helper()
	r := &rig{t: t, nats: natstest.Start(t, changes...), api: newAPI(t)}
	r.nc, r.js = r.nats.Connect()
	_, err := r.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}})
	must(t, err)
	return r
}

// file returns routes behind a [nats] table for the rig's server, with $API standing for the API's URL.
func (r *rig) file(routes string) string {
	return fmt.Sprintf("[nats]\nurl = %q\n%s", r.nats.ClientURL(), r.api.fill(routes))
}

// start starts a worker on routes, and waits until it is ready.
func (r *rig) start(routes string) *worker {
	r.t.Helper()
	return newWorker(r.t, r.file(routes)).start()
}

// retryWhileNoStream is for a cluster, where a client's server may hear of a new stream only after
// the stream has been created.
var retryWhileNoStream = jetstream.WithRetryAttempts(20)

// publish stores count messages with the bodies {"n":1}, {"n":2} and so on.
func (r *rig) publish(subject string, count int) {
	r.t.Helper()
	for n := range count {
		_, err := r.js.Publish(r.t.Context(), subject, fmt.Appendf(nil, `{"n":%d}`, n+1), retryWhileNoStream)
		must(r.t, err)
	}
}

// jobsRoute is the route "jobs", from jobs.> to the API through a leaky bucket. Its sink's table
// comes last, so that a test can append keys.
func jobsRoute(rate string) string {
	return strings.ReplaceAll(`
[[route]]
name = "jobs"
[route.source]
subjects = ["jobs.>"]
[[route.limit]]
algorithm = "leaky_bucket"
rate = "RATE"
[route.sink]
type = "http"
url = "$API/jobs"
`, "RATE", rate)
}
