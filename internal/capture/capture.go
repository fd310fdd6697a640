// Package capture reads and writes messages as JSON Lines: what the file sink saves, and simulate
// takes as traffic. A body comes back byte for byte, and a record from a newer release is refused. Start
// at Append and NewReader.
package capture

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/internal/jsonstream"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// format is the version that each line carries as "v". A line without one is of version 1.
const format = 1

// MaxRecord is the longest record that a Reader takes, in bytes.
const MaxRecord = 64 << 20

// Record is one captured message.
type Record struct {
	// Time is when the message left its route.
	Time time.Time
	// Message has a Subject, Header, Body and Published. Where a line gives only one of the two
	// times, it stands for both.
	Message message.Message
}

// Append appends the line for m, which left at the given time. The body is a string under "body",
// or under "body_base64" if it is not UTF-8, so its bytes are kept exactly.
func Append(dst []byte, left time.Time, m *message.Message) []byte {
	dst = left.UTC().AppendFormat(append(dst, `{"time":"`...), time.RFC3339Nano)
	dst = gjson.AppendJSONString(append(dst, `","subject":`...), m.Subject)
	dst = append(dst, `,"headers":{`...)
	if len(m.Header) > 0 {
		for _, name := range slices.Sorted(maps.Keys(m.Header)) {
			dst = append(gjson.AppendJSONString(dst, name), ":["...)
			for _, value := range m.Header[name] {
				dst = append(gjson.AppendJSONString(dst, value), ',')
			}
			dst = append(bytes.TrimSuffix(dst, []byte(",")), "],"...)
		}
		dst = dst[:len(dst)-1]
	}
	if utf8.Valid(m.Body) {
		dst = gjson.AppendJSONString(append(dst, `},"body":`...), string(m.Body))
	} else {
		dst = append(base64.StdEncoding.AppendEncode(append(dst, `},"body_base64":"`...), m.Body), '"')
	}
	dst = m.Published.UTC().AppendFormat(append(dst, `,"published":"`...), time.RFC3339Nano)
	dst = gjson.AppendJSONString(append(dst, `","id":`...), m.ID())
	dst = strconv.AppendInt(append(dst, `,"v":`...), format, 10)
	return append(dst, "}\n"...)
}

// Reader reads a capture in any form that package jsonstream does. In a record written by hand, a header
// may be one string, and the body any JSON value.
type Reader struct{ values *jsonstream.Reader }

// NewReader returns a Reader of r.
func NewReader(r io.Reader) *Reader { return &Reader{jsonstream.NewReader(r, MaxRecord)} }

// Read returns the next record, or io.EOF after the last. Any other error starts with a line number.
func (r *Reader) Read() (Record, error) {
	text, err := r.values.Next()
	if err != nil {
		return Record{}, err
	}
	record, err := parse(text)
	if err != nil {
		return Record{}, fmt.Errorf("line %d: %w", r.values.Line(), err)
	}
	return record, nil
}

func parse(text []byte) (record Record, err error) {
	if text[0] != '{' {
		return record, errors.New("it is not a JSON object")
	}
	var version int64
	gjson.ParseBytes(text).ForEach(func(name, value gjson.Result) bool {
		if name.Str == "v" {
			version = value.Int()
		} else if err == nil && value.Type != gjson.Null {
			err = record.set(name.Str, value)
		}
		return true
	})
	m := &record.Message
	switch {
	case version > format:
		err = store.ErrNewerFormat
	case err != nil:
	case m.Subject == "":
		err = errors.New(`it has no "subject"`)
	case record.Time.IsZero() && m.Published.IsZero():
		err = errors.New(`it has no "time"`)
	case record.Time.IsZero():
		record.Time = m.Published
	case m.Published.IsZero():
		m.Published = record.Time
	}
	return record, err
}

func (r *Record) set(name string, value gjson.Result) (err error) {
	m := &r.Message
	switch name {
	case "time":
		r.Time, err = parseTime(name, value)
	case "published":
		m.Published, err = parseTime(name, value)
	case "subject":
		m.Subject = value.Str
	case "headers":
		m.Header, err = parseHeaders(value)
	case "body":
		if value.Type == gjson.String {
			m.Body = []byte(value.Str)
		} else {
			m.Body = []byte(value.Raw)
		}
	case "body_base64":
		if json.Unmarshal([]byte(value.Raw), &m.Body) != nil {
			err = errors.New(`"body_base64" is not base64`)
		}
	}
	return err
}

// parseTime takes RFC 3339, and the forms that databases and strftime write: a space for the T, and
// an offset with no colon or no minutes. A time with no zone is ambiguous.
func parseTime(name string, value gjson.Result) (time.Time, error) {
	text := strings.Replace(value.Str, " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07"} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is not a time with a zone, such as \"2026-03-01T10:15:00.25Z\"", name)
}

func parseHeaders(object gjson.Result) (header map[string][]string, err error) {
	if !object.IsObject() {
		return nil, errors.New(`"headers" is not an object`)
	}
	object.ForEach(func(name, values gjson.Result) bool {
		if header == nil {
			header = map[string][]string{}
		}
		for _, value := range values.Array() {
			header[name.Str] = append(header[name.Str], value.String())
		}
		return true
	})
	return header, nil
}
