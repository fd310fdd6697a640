package connect

import (
	"fmt"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// The file names one server. When that one loses its route, it stops naming the other.
func TestWorkerLeavesAServerThatIsCutOff(t *testing.T) {
	t.Parallel()
	port := testkit.Port(t)
	route := testkit.StartProxy(t, fmt.Sprint("127.0.0.1:", port))
	start := func(port int, routes string) *natstest.Server {
		return natstest.Start(t, func(o *server.Options) {
			o.JetStream, o.Username, o.Password = false, "ann", "right"
			o.Cluster = server.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: port}
			o.Routes = server.RoutesFromStr(routes)
		})
	}
	other, own := start(port, ""), start(-1, "nats://"+route.Addr())
	link, _, err := connectWorker(t, &config.File{NATS: config.NATS{URL: "ann:right@" + own.Addr().String()}})
	natstest.Must(t, err)
	nc := link.Space.Conn()
	natstest.Until(t, "the other server to be named", func() bool { return len(nc.Servers()) == 2 })

	polls := 0
	go link.MoveWhileCutOff(t.Context(), func() bool {
		if polls++; polls == 1 {
			route.Refuse()
			route.Cut()
		}
		return own.NumRoutes() == 0 && len(nc.Servers()) == 1
	}, zap.NewNop())
	natstest.Until(t, "the move", func() bool { return nc.ConnectedServerId() == other.ID() })
}
