package embedded

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/natstest"
)

// The limits are the whole process's, so these tests cannot run in parallel.
func TestTheServerRecoversFromFailedWrites(t *testing.T) {
	for name, limit := range map[string]struct {
		resource int
		most     uint64
	}{
		"no room":        {syscall.RLIMIT_FSIZE, 400 << 10}, // less than a message, but enough for the log that go test keeps
		"no descriptors": {syscall.RLIMIT_NOFILE, 3},
	} {
		t.Run(name, func(t *testing.T) {
			s, err := Start(config.Embedded{Listen: "127.0.0.1:0", DataDir: t.TempDir()}, "", zap.NewNop())
			must(t, err)
			defer s.Stop()
			ctx, cancel := context.WithCancel(t.Context())
			var repairs sync.WaitGroup
			defer repairs.Wait()
			defer cancel()
			repairs.Go(func() {
				if err := s.KeepWritable(ctx); err != nil {
					t.Error(err)
				}
			})
			url := s.URL()
			nc, err := nats.Connect(url, append(s.ClientOptions(), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))...)
			must(t, err)
			defer nc.Close()
			js, err := jetstream.New(nc, jetstream.WithDefaultTimeout(natstest.Timeout))
			must(t, err)
			stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "JOBS", Subjects: []string{"jobs"}})
			must(t, err)
			var stored uint64
			publish := func() bool {
				ctx, cancel := context.WithTimeout(ctx, time.Second)
				defer cancel()
				_, err := js.Publish(ctx, "jobs", make([]byte, 512<<10))
				if err == nil {
					stored++
				}
				return err == nil
			}
			publish()

			var usual syscall.Rlimit
			must(t, syscall.Getrlimit(limit.resource, &usual))
			must(t, syscall.Setrlimit(limit.resource, &syscall.Rlimit{Cur: limit.most, Max: usual.Max}))
			restore := func() { must(t, syscall.Setrlimit(limit.resource, &usual)) }
			defer restore()
			natstest.Until(t, "a write to fail", func() bool { return !publish() })
			natstest.Until(t, "the problem to show", func() bool { return s.Problem() != nil })
			restore()
			if errors.Is(s.Problem(), ErrDiskFull) {
				t.Errorf("%v was taken for a full disk", name)
			}

			natstest.Until(t, "a write to succeed", func() bool { return s.Problem() == nil && publish() })
			info, err := stream.Info(ctx)
			must(t, err)
			if info.State.Msgs < stored || s.URL() != url {
				t.Errorf("%d of %d messages are left, at %s for %s", info.State.Msgs, stored, s.URL(), url)
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
