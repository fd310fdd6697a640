package publish

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"

	"github.com/shaper/shaper/internal/jsonstream"
	"github.com/shaper/shaper/internal/term"
)

// Body is one message to publish.
type Body struct {
	Data []byte
	// Line is where in the input it came from, from 1. It is 0 if the input is not read by lines.
	Line int
}

// Input yields bodies of at most limit bytes, and stops after its first error.
type Input func(limit int) iter.Seq2[Body, error]

// Repeat yields the same body count times.
func Repeat(data []byte, count int64) Input {
	return func(limit int) iter.Seq2[Body, error] {
		return func(yield func(Body, error) bool) {
			if len(data) > limit {
				yield(Body{}, tooLarge("the body", limit))
				return
			}
			for range count {
				if !yield(Body{Data: data}, nil) {
					return
				}
			}
		}
	}
}

const byteOrderMark = "\uFEFF"

// Lines yields each line of r that is not blank, without its LF or CRLF. UTF-16 with a byte order
// mark, which PowerShell writes, becomes UTF-8. Other bytes are passed on as they are.
//
// If the first line is only an opening bracket, r is pretty-printed JSON, and no line of it is a message.
// Lines then yields each value, or each element of its one array.
func Lines(r io.Reader) Input {
	return func(limit int) iter.Seq2[Body, error] {
		return func(yield func(Body, error) bool) {
			rest := bufio.NewReader(jsonstream.UTF8(r))
			first, err := rest.ReadSlice('\n')
			text := io.Reader(bytes.NewReader(bytes.Clone(first)))
			if !errors.Is(err, io.EOF) { // A terminal would wait again if it were read again.
				text = io.MultiReader(text, rest)
			}
			if opensJSONValue(first) {
				yieldValues(text, limit, yield)
				return
			}
			scanner := bufio.NewScanner(text)
			scanner.Buffer(make([]byte, 64<<10), limit+len(byteOrderMark+"\r\n"))
			line := 1
			for ; scanner.Scan(); line++ {
				// Files that were joined have a mark at the start of each.
				data := bytes.TrimPrefix(scanner.Bytes(), []byte(byteOrderMark))
				if len(data) > limit {
					yield(Body{}, tooLarge(fmt.Sprint("line ", line), limit))
					return
				}
				if len(bytes.TrimSpace(data)) > 0 && !yield(Body{Data: bytes.Clone(data), Line: line}, nil) {
					return
				}
			}
			if err := scanner.Err(); errors.Is(err, bufio.ErrTooLong) {
				yield(Body{}, tooLarge(fmt.Sprint("line ", line), limit))
			} else if err != nil {
				yield(Body{}, fmt.Errorf("line %d cannot be read: %w", line, err))
			}
		}
	}
}

// opensJSONValue reports whether a line is the first of a pretty-printed JSON value.
func opensJSONValue(line []byte) bool {
	text := string(bytes.Join(bytes.Fields(line), nil))
	return text == "{" || text == "[" || text == "[{"
}

// yieldValues yields each JSON value of r.
func yieldValues(r io.Reader, limit int, yield func(Body, error) bool) {
	for values := jsonstream.NewReader(r, limit); ; {
		data, err := values.Next()
		if errors.Is(err, io.EOF) || !yield(Body{Data: data}, err) || err != nil {
			return
		}
	}
}

func tooLarge(what string, limit int) error {
	return fmt.Errorf("%s is larger than the %s that the server's max_payload allows", what, term.Plural(limit, "byte"))
}
