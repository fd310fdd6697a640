// Package jsonstream reads a series of JSON values as people and their tools save them: JSON Lines,
// pretty-printed values one after another, or the elements of one array.
//
// The text is UTF-8, or UTF-16 with a byte order mark. Blank lines, CRLF and the marks inside joined
// files make no difference. Memory is bounded by the largest value, every error names its line, and text
// in another format, such as CSV, is refused before it yields a value. Start at NewReader.
package jsonstream

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shaper/shaper/internal/term"
)

const (
	byteOrderMark = "\uFEFF"
	whitespace    = " \t\r\n"
)

// Error is a fault in the input.
type Error struct {
	// Line counts from 1.
	Line  int
	Cause string
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Cause) }

// Reader reads one value at a time. It waits for no input beyond the value's own line, except to see
// whether an array at the start is the whole input.
type Reader struct {
	in      *input
	decoder *json.Decoder
	started bool
	// inArray is set while the values are the elements of the one array that is the input.
	inArray bool
	// lines is how many line ends the last value had.
	lines int
}

// NewReader returns a Reader of values that are at most limit bytes long.
func NewReader(r io.Reader, limit int) *Reader {
	in := &input{from: r, limit: limit}
	return &Reader{in: in, decoder: json.NewDecoder(in)}
}

// Next returns the next value, or io.EOF after the last. A value of one line is returned as it was
// written, and a longer one is made into one line. After any error, the Reader is of no more use.
func (r *Reader) Next() ([]byte, error) {
	if !r.started {
		r.started = true
		r.start()
	}
	if r.inArray && !r.decoder.More() {
		return nil, r.finishArray()
	}
	value, err := r.decode()
	if err != nil {
		return nil, err
	}
	r.lines = bytes.Count(value, []byte("\n"))
	switch {
	case len(value) > r.in.limit:
		return nil, r.tooLarge(r.Line())
	case !utf8.Valid(value):
		return nil, &Error{r.Line(), "it is not UTF-8: save the file as UTF-8"}
	case !r.inArray && value[0] != '{' && value[0] != '[' && !r.atLineEnd():
		// The first cell of a CSV row can be a JSON string or number.
		return nil, &Error{r.Line(), notJSON(append(value, r.unread()...), "more follows the value on its line")}
	case r.lines > 0:
		var line bytes.Buffer
		err = json.Compact(&line, value)
		return line.Bytes(), err
	}
	return value, nil
}

// Line returns the line on which the last value started. It is too slow to call for every value.
func (r *Reader) Line() int { return r.unreadLine() - r.lines }

// start decides whether the input is one array, or a series of values of which the first is an array.
func (r *Reader) start() {
	r.in.from = UTF8(r.in.from)
	if !r.decoder.More() || !bytes.HasPrefix(r.unread(), []byte("[")) {
		return
	}
	seen := bytes.NewBuffer(r.unread())
	line, from := r.unreadLine(), r.in.from
	r.in.from = io.TeeReader(from, seen)
	series := r.decoder.Decode(new(json.RawMessage)) == nil && r.decoder.More()
	r.in.from = from
	r.restart(seen.Bytes(), line)
	if !series {
		r.inArray = true
		_, _ = r.decoder.Token() // It is the bracket that was seen above.
	}
}

// restart goes on with a new decoder, which reads text before the rest of the input.
func (r *Reader) restart(text []byte, line int) {
	r.in.pending = append(text, r.in.pending...)
	r.in.lineEnds, r.in.spent = line-1, 0
	r.decoder = json.NewDecoder(r.in)
}

func (r *Reader) decode() (value json.RawMessage, err error) {
	for {
		r.in.spent = 0
		err = r.decoder.Decode(&value)
		if err == nil || errors.Is(err, io.EOF) && !r.inArray {
			return value, err
		}
		// Files that were joined have a mark at the start of each.
		unread := r.unread()
		before, after, found := bytes.Cut(unread, []byte(byteOrderMark[:1]))
		if r.inArray || !found || len(bytes.Trim(before, whitespace)) > 0 {
			return nil, r.explain(err)
		}
		r.restart(after, r.unreadLine()+bytes.Count(before, []byte("\n")))
		var rest [len(byteOrderMark) - 1]byte
		if _, short := io.ReadFull(r.in, rest[:]); short != nil || string(rest[:]) != byteOrderMark[1:] {
			return nil, &Error{r.unreadLine(), notJSON(nil, "it starts with a character that no value does")}
		}
	}
}

// finishArray reads the closing bracket, and returns io.EOF if nothing follows.
func (r *Reader) finishArray() error {
	if _, err := r.decoder.Token(); err != nil {
		return r.explain(err)
	}
	if _, err := r.decoder.Token(); !errors.Is(err, io.EOF) {
		return &Error{r.unreadLine(), "more follows the array: give one array, or one value on each line"}
	}
	return io.EOF
}

// explain turns a decoder's error into one that has a line.
func (r *Reader) explain(err error) error {
	unread := r.unread()
	value := bytes.TrimLeft(unread, whitespace)
	line := r.unreadLine() + bytes.Count(unread[:len(unread)-len(value)], []byte("\n"))
	_, invalid := errors.AsType[*json.SyntaxError](err)
	switch {
	case errors.Is(err, errTooLarge):
		return r.tooLarge(line)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return &Error{line, "it is not JSON: the input ends before the value does"}
	case !invalid:
		return fmt.Errorf("line %d cannot be read: %w", line, err)
	}
	// A decoder's offsets leave out the white space that it skipped, so the value is scanned again.
	if again, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(value, new(json.RawMessage))); ok && again.Error() == err.Error() {
		if at := line + bytes.Count(value[:max(again.Offset-1, 0)], []byte("\n")); at > line {
			return &Error{at, fmt.Sprintf("the value that starts on line %d is not JSON: %v", line, err)}
		}
	}
	return &Error{line, notJSON(value, err.Error())}
}

func (r *Reader) tooLarge(line int) error {
	return &Error{line, "the value is larger than the limit of " + term.Bytes(r.in.limit)}
}

// unread returns what the decoder has taken from the input and not yet consumed.
func (r *Reader) unread() []byte {
	text, _ := io.ReadAll(r.decoder.Buffered()) // It reads from memory.
	return text
}

// unreadLine returns the line on which the unread text starts.
func (r *Reader) unreadLine() int { return 1 + r.in.lineEnds - bytes.Count(r.unread(), []byte("\n")) }

// atLineEnd reports whether only white space follows on this line, as far as it has been read.
func (r *Reader) atLineEnd() bool {
	rest := r.decoder.Buffered()
	for c := []byte{' '}; ; {
		if n, _ := rest.Read(c); n == 0 || c[0] != ' ' && c[0] != '\t' {
			return n == 0 || c[0] == '\n' || c[0] == '\r'
		}
	}
}

var errTooLarge = errors.New("too large")

// input counts lines, and keeps a decoder from buffering much more than one value's limit.
type input struct {
	// pending is read before from.
	pending  []byte
	from     io.Reader
	limit    int
	spent    int // bytes read for the present value
	lineEnds int
}

func (in *input) Read(p []byte) (n int, err error) {
	const chunk = 64 << 10
	if in.spent > in.limit+chunk {
		return 0, errTooLarge
	}
	p = p[:min(len(p), chunk)]
	if len(in.pending) > 0 {
		n = copy(p, in.pending)
		in.pending = in.pending[n:]
	} else {
		n, err = in.from.Read(p)
	}
	in.spent += n
	in.lineEnds += bytes.Count(p[:n], []byte("\n"))
	return n, err
}

// UTF8 returns r without its byte order mark, and converted to UTF-8 if that mark says UTF-16, as in what
// PowerShell writes. Other bytes pass as they are. A short first line that is typed is passed on at once.
func UTF8(r io.Reader) io.Reader {
	buffered := bufio.NewReader(r)
	first, err := buffered.Peek(1)
	switch {
	case errors.Is(err, io.EOF): // A terminal would wait again if it were read again.
		return bytes.NewReader(nil)
	case err == nil && first[0] >= byteOrderMark[0]:
		return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop))
	}
	return buffered
}
