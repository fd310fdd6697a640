package handover

import (
	"bytes"
	"context"
	"errors"
	"os"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shaper/shaper/message"
)

func messages(sequences ...uint64) (msgs []*message.Message) {
	for _, sequence := range sequences {
		msgs = append(msgs, &message.Message{Sequence: sequence, Published: time.Unix(1_800_000_000, int64(sequence))})
	}
	return msgs
}

func inherit(t *testing.T, log Log) *Inheritance {
	t.Helper()
	in, err := Inherit(t.Context(), log)
	if err != nil {
		t.Fatal(err)
	}
	return in
}

func await(in *Inheritance, sequences ...uint64) chan message.Answer {
	answer := make(chan message.Answer, 1)
	in.Await(messages(sequences...), func(a message.Answer) { answer <- a })
	return answer
}

func TestFormat1IsRead(t *testing.T) {
	t.Parallel()
	data, err := os.ReadFile("testdata/log.v1")
	if err != nil {
		t.Fatal(err)
	}
	in := inherit(t, &MemoryLog{records: bytes.Split(bytes.TrimSpace(data), []byte("\n"))})
	want := message.Answer{
		Outcome: message.Throttled, Detail: "slow down", Only: []int{0}, Status: 429, Body: []byte("hi"),
		Truncated: true, MayHaveActed: true, Wait: time.Second, WholeRoute: true,
	}
	if got := <-await(in, 2); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	if got := <-await(in, 1); got.Outcome != message.Delivered {
		t.Errorf("the rest of the batch got %+v", got)
	}
	if in.Tag(messages(3)[0]) != 0 {
		t.Error("an answer that was used is inherited again")
	}
	if _, err := Inherit(t.Context(), &MemoryLog{records: [][]byte{[]byte(`{"version":2}`)}}); err == nil {
		t.Error("a later format was accepted")
	}
}

func TestAnAnswerOutlastsARunThatDidNotUseIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := &MemoryLog{}
		r := NewReporter(log)
		quick, slow := r.Add(messages(1, 2)), r.Add(messages(3))
		if err := r.Announce(t.Context()); err != nil {
			t.Fatal(err)
		}
		go r.Report(t.Context(), func() { t.Error("aborted") }) //nolint:errcheck // Its effect is checked.

		second := inherit(t, log)
		first, last := await(second, 1), await(second, 3)
		r.Answered(quick, &message.Answer{Outcome: message.Rejected})
		minute, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		second.Follow(minute)
		if a := <-first; a.Outcome != message.Unsent || len(last) > 0 {
			t.Errorf("half of a rejected batch got %+v, and the slow call %d answers", a, len(last))
		}
		_ = second.Close(t.Context())

		third := inherit(t, log)
		r.Answered(slow, &message.Answer{Outcome: message.Delivered})
		last = await(third, 3)
		third.Follow(t.Context())
		if a := <-last; a.Outcome != message.Delivered {
			t.Errorf("the slow call got %+v", a)
		}
		if _ = third.Close(t.Context()); inherit(t, log) != nil {
			t.Error("the log was not emptied")
		}
	})
}

// cutOff is a Log whose writes hang.
type cutOff struct{ Log }

func (cutOff) Append(ctx context.Context, _ []byte) error {
	<-ctx.Done()
	return errors.New("no answer")
}

func TestCallsAreAbortedBeforeTheNextRunGivesThemUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := &MemoryLog{}
		r := NewReporter(log)
		r.Add(messages(1))
		_ = r.Announce(t.Context())
		r.log = cutOff{log}
		aborted := make(chan struct{}, 3)
		go r.Report(t.Context(), func() { aborted <- struct{}{} }) //nolint:errcheck // It fails.
		in := inherit(t, log)
		answer := await(in, 1)
		in.Follow(t.Context())
		if a := <-answer; a.Outcome != message.Unsent || len(aborted) == 0 {
			t.Errorf("got %+v after %d aborts", a, len(aborted))
		}
		time.Sleep(time.Minute)
	})
}
