package logqueue

import (
	"testing"
	"testing/synctest"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

func TestAnUnreadLogBlocksNobodyAndItsLossesAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		out, written := observer.New(zap.InfoLevel)
		read := make(chan struct{})
		log, queue := New(zap.New(out, zap.Hooks(func(zapcore.Entry) error { <-read; return nil })))
		log.Info("blocks the writer")
		synctest.Wait()
		for i := range capacity + 7 {
			log.With(zap.Int("n", i)).Info("line")
		}
		queue.Flush() // gives up
		if queue.Dropped() != 7 {
			t.Errorf("%d lines were dropped, want 7", queue.Dropped())
		}
		close(read)
		queue.Flush()
		lines := written.All()
		if len(lines) != capacity+2 {
			t.Fatalf("%d lines were written", len(lines))
		}
		for i, l := range lines[1 : capacity+1] {
			if l.ContextMap()["n"] != int64(i) {
				t.Fatalf("line %d is %v", i, l.ContextMap())
			}
		}
		if notice := lines[capacity+1].ContextMap(); notice["lines"] != uint64(7) {
			t.Errorf("the notice says %v", notice)
		}
	})
}
