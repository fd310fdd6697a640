package publish

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"testing/iotest"
)

func TestLines(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ input, want string }{
		"empty":           {"", ""},
		"no last newline": {"a\nb", "1:a 2:b "},
		"CRLF and blanks": {"a\r\n\r\n \t\r\n b\r\n", "1:a 4: b "},
		"joined BOMs":     {"\uFEFFa\n\uFEFFb\n\uFEFF\n", "1:a 2:b "},
		"UTF-16 LE":       {"\xff\xfea\x00\r\x00\n\x00\xe9\x00\r\x00\n\x00", "1:a 2:é "},
		"UTF-16 BE":       {"\xfe\xff\x00a\x00\n\xd8\x3d\xde\x00", "1:a 2:😀 "},
		"other bytes":     {"\xff\x00\x01\n\xe9", "1:\xff\x00\x01 2:\xe9 "},
		"pretty-printed":  {"[\r\n 1\r\n]\r\n{\n}\n", "0:[1] 0:{} "},
		"pretty array":    {"[\n 1,\n {}\n]\n", "0:1 0:{} "},
		"array in a line": {"[1,2]\n", "1:[1,2] "},
		"at the limit":    {"\uFEFF12345678\r\n", "1:12345678 "},
		"past the limit":  {"a\n\n123456789\nb\n", "1:a line 3 is larger than the 8 bytes that the server's max_payload allows"},
		"far past it":     {"a\n" + strings.Repeat("x", 100_000), "1:a line 2 is larger than the 8 bytes that the server's max_payload allows"},
	} {
		got := ""
		for body, err := range Lines(iotest.HalfReader(strings.NewReader(c.input)))(8) {
			if err != nil {
				got += err.Error()
			} else {
				got += fmt.Sprintf("%d:%s ", body.Line, body.Data)
			}
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func FuzzLines(f *testing.F) {
	f.Add([]byte("\xff\xfea\x00\n\x00b"))
	f.Add([]byte("a\r\n\nb"))
	f.Fuzz(func(t *testing.T, input []byte) {
		last := 0
		for body, err := range Lines(bytes.NewReader(input))(16) {
			if err == nil && (body.Line != 0 && body.Line <= last || len(body.Data) == 0 || len(body.Data) > 16 || bytes.Contains(body.Data, []byte("\n"))) {
				t.Errorf("line %d after %d is %q", body.Line, last, body.Data)
			}
			last = body.Line
		}
	})
}
