package send

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/message"
)

const delivered = "delivered"

// outcome is what a line of the output says of its item.
type outcome struct {
	Item    int64  `json:"item"`
	Outcome string `json:"outcome"`
	Status  int    `json:"status,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Detail  string `json:"detail,omitempty"`
}

// line is one line of the output.
type line struct {
	outcome
	Request json.RawMessage `json:"request"`
	// Answer is the answer itself if it is JSON, and otherwise a string. AnswerBase64 has one that is not text.
	Answer       json.RawMessage `json:"answer,omitempty"`
	AnswerBase64 []byte          `json:"answer_base64,omitempty"`
	Truncated    bool            `json:"answer_truncated,omitempty"`
}

func newLine(r message.Result) line {
	l := line{
		outcome: outcome{int64(r.Message.Sequence), r.Outcome, r.Status, string(r.Reason), r.Detail},
		Request: r.Message.Body, Truncated: r.Truncated,
	}
	switch {
	case r.Status == 0:
	case !utf8.Valid(r.Body):
		l.AnswerBase64 = r.Body
	case template.CheckJSON(r.Body) == nil:
		l.Answer = r.Body
	default:
		l.Answer, _ = json.Marshal(string(r.Body)) // A string always marshals.
	}
	return l
}

// Counts sums up the settled items, those of earlier runs included.
type Counts struct {
	Delivered, Failed int64
	// Earlier is how many items earlier runs settled, and DeliveredEarlier how many of those were delivered.
	Earlier, DeliveredEarlier int64
	Failures                  []Failure
}

// Settled returns the number of items that have an outcome.
func (c Counts) Settled() int64 { return c.Delivered + c.Failed }

// Failure counts the items that were not delivered for one reason, and with one status.
type Failure struct {
	Reason string
	Status int
	Count  int64
	// Item and Detail are of the first such item.
	Item   int64
	Detail string
}

// output writes one line for each item, and knows which items have one.
type output struct {
	// to and buffer are used only by write, which is called from one goroutine at a time.
	to     io.Writer
	buffer bytes.Buffer
	file   *os.File // nil for stdout

	mu sync.Mutex
	// settled has a bit for each item, in words of 64.
	settled map[int64]uint64
	sums    Counts
	failure error
}

// openOutput opens a job's output for appending, and reads the lines that it has.
func openOutput(path string, stdout io.Writer) (*output, error) {
	o := &output{to: stdout, settled: map[int64]uint64{}}
	if path == "" {
		return o, nil
	}
	resumable := Resumable(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	if err != nil {
		return nil, refuse("cannot write the output: %w", err)
	}
	o.to, o.file = file, file
	if resumable {
		if err := o.readEarlier(path); err != nil {
			return nil, errors.Join(err, file.Close())
		}
	}
	o.sums.Earlier, o.sums.DeliveredEarlier = o.sums.Settled(), o.sums.Delivered
	return o, nil
}

// readEarlier counts the lines of earlier runs. It removes a last line that a crash has cut short.
func (o *output) readEarlier(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewReader(file)
	for number, offset := 1, int64(0); ; number++ {
		text, err := lines.ReadBytes('\n')
		last := errors.Is(err, io.EOF)
		if err != nil && !last || len(text) == 0 {
			return ignoreEOF(err)
		}
		var earlier outcome
		switch valid := json.Unmarshal(text, &earlier) == nil && earlier.Item > 0 && earlier.Outcome != ""; {
		case valid:
			o.count(earlier)
		case last && !json.Valid(text):
			return os.Truncate(path, offset)
		case len(bytes.TrimSpace(text)) > 0:
			return refuse("line %d of %s is not one that shaper send wrote, so the job cannot resume: mend or remove that line", number, path)
		}
		if last {
			_, err := io.WriteString(o.to, "\n")
			return err
		}
		offset += int64(len(text))
	}
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// write appends a line for each result whose item has none yet. Once a write has failed, it writes no
// more, so that no line follows a broken one.
func (o *output) write(results []message.Result) {
	if o.err() != nil {
		return
	}
	o.buffer.Reset()
	encoder := json.NewEncoder(&o.buffer)
	encoder.SetEscapeHTML(false)
	var written []outcome
	var errs []error
	for _, r := range results {
		if !o.has(int64(r.Message.Sequence)) {
			l := newLine(r)
			written, errs = append(written, l.outcome), append(errs, encoder.Encode(l))
		}
	}
	_, err := o.to.Write(o.buffer.Bytes())
	if err = errors.Join(append(errs, err)...); err != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.failure = fmt.Errorf("cannot write the output: %w", err)
		return
	}
	for _, w := range written {
		o.count(w)
	}
}

// count notes that an item has its line.
func (o *output) count(of outcome) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.hasLocked(of.Item) {
		return
	}
	o.settled[of.Item/64] |= 1 << (of.Item % 64)
	if of.Outcome == delivered {
		o.sums.Delivered++
		return
	}
	o.sums.Failed++
	reason := cmp.Or(of.Reason, of.Outcome)
	i := slices.IndexFunc(o.sums.Failures, func(f Failure) bool { return f.Reason == reason && f.Status == of.Status })
	if i < 0 {
		i = len(o.sums.Failures)
		o.sums.Failures = append(o.sums.Failures, Failure{Reason: reason, Status: of.Status, Item: of.Item, Detail: of.Detail})
	}
	o.sums.Failures[i].Count++
}

// has reports whether an item has its line.
func (o *output) has(item int64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.hasLocked(item)
}

func (o *output) hasLocked(item int64) bool { return o.settled[item/64]&(1<<(item%64)) != 0 }

func (o *output) counts() Counts {
	o.mu.Lock()
	defer o.mu.Unlock()
	counts := o.sums
	counts.Failures = slices.Clone(counts.Failures)
	return counts
}

// err returns why the output cannot be written, or nil.
func (o *output) err() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.failure
}

func (o *output) close() error {
	if o.file == nil {
		return o.err()
	}
	_ = o.file.Sync() // A device or a pipe cannot be synced.
	return cmp.Or(o.file.Close(), o.err())
}
