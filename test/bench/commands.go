package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/testkit"
)

// sendFile measures "shaper send" on a file of the row's messages, with an output file.
func sendFile(t *trial) (usage, error) {
	input := filepath.Join(t.dir, "in.jsonl")
	if err := t.writeMessages(input); err != nil {
		return usage{}, err
	}
	var err error
	cmd := testkit.Command(t.programs.shaper, "send", "--url", t.target, "--rate", open, input, "-o", filepath.Join(t.dir, "out.jsonl"))
	if t.worker, err = t.start(cmd, "worker.log"); err != nil {
		return usage{}, err
	}
	// The command exits after its last item, and its CPU and memory can no longer be read then.
	u, err := t.follow("arrivals", t.arrived, t.messages*9/10)
	if err != nil {
		return u, err
	}
	if status, err := t.worker.Wait(); err != nil || status != 0 {
		return u, errors.Join(fmt.Errorf("send exited with %d", status), err)
	}
	return u, expect("arrivals", t.arrived, t.messages)
}

func sendFigures(t *trial) ([]figure, error) {
	u, err := sendFile(t)
	return u.figures(), err
}

func (t *trial) writeMessages(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	var m nats.Msg
	w := bufio.NewWriter(file)
	for id := range t.messages {
		t.compose(&m, id, 0)
		_, _ = w.Write(append(m.Data, '\n')) // Flush reports any error.
	}
	return errors.Join(w.Flush(), file.Close())
}

// purgeEverySecond measures the worst case of a filtered purge, in which each letter needs a request of its own.
func purgeEverySecond(t *trial) ([]figure, error) {
	if _, err := deadLetterFlood(t); err != nil {
		return nil, err
	}
	began := time.Now()
	if _, err := t.shaper("dlq", "purge", "--key", "tenant-0", "--yes"); err != nil {
		return nil, err
	}
	took, left := time.Since(began), t.messages/2
	return []figure{{"letters deleted a second", float64(t.messages-1-left) / took.Seconds()}},
		expect("dead letters left", t.inStream("SHAPER_DEAD"), left)
}

// traceOne measures "shaper trace" for a message in the middle of the history.
func traceOne(t *trial) ([]figure, error) {
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	if _, err := t.reach("arrivals", t.feed(), t.messages); err != nil {
		return nil, err
	}
	if err := t.finish(t.messages); err != nil {
		return nil, err
	}
	history, err := t.js.Stream(t.ctx, "SHAPER_HISTORY")
	if err != nil {
		return nil, err
	}
	began := time.Now()
	_, err = t.shaper("trace", publisherID(t.messages/2))
	return []figure{{"history, MiB", float64(history.CachedInfo().State.Bytes) / (1 << 20)}, {"trace, ms", in(time.Millisecond, time.Since(began))}}, err
}
