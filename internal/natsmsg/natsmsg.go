// Package natsmsg makes a message safe to republish.
//
// Some headers are instructions: Nats-Rollup purges a stream, and Status makes a client take the message
// for the server's. [Header] renames such headers so that they are only data, and [Restore] gives back
// the original names exactly. [Escape] and [Unescape] do the same for any text used as a header's value.
package natsmsg

import (
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/message"
)

// Prefix goes before the name of a header that cannot be republished under its own.
const Prefix = "Shaper-Original-"

// Header returns a copy of m's headers that instructs no server or client: Nats-* ones, Status and
// Description go under Prefix. So do names that a client would refuse to send, and the names in own,
// which the caller is about to set itself. The copy shares its values with m.
func Header(m *message.Message, own ...string) nats.Header {
	return fill(make(nats.Header, len(m.Header)+len(own)), m, own)
}

// Reuse is Header for a caller that publishes one message at a time. It may return spare, refilled.
func Reuse(spare nats.Header, m *message.Message) nats.Header {
	// A map never shrinks, and a large one would slow every later message.
	if len(m.Header) > 16 {
		return Header(m)
	}
	clear(spare)
	return fill(spare, m, nil)
}

func fill(header nats.Header, m *message.Message, own []string) nats.Header {
	if len(m.Header) == 0 {
		return header // ranging over an empty map is not free
	}
	for name, values := range m.Header {
		is := func(other string) bool { return strings.EqualFold(name, other) }
		switch {
		case startsWith(name, "Nats-"):
			// Some 2.11 servers miss a header if its name appears earlier inside another's.
			name = Prefix + name[:4] + "_" + escapeName(name[5:])
		case is("Status"), is("Description"), slices.ContainsFunc(own, is), strings.HasPrefix(name, Prefix),
			!ValidName(name):
			name = escapeName(name)
			// Restore would take such a name for a renamed Nats-* header.
			if startsWith(name, "Nats_") {
				name = name[:4] + "%5F" + name[5:]
			}
			name = Prefix + name
		}
		header[name] = slices.Clip(values)
	}
	return header
}

// Restore undoes Header. It leaves out the headers named in own, and the Nats-* ones that were added
// to the copy. The result is nil if none is left.
func Restore(header nats.Header, own ...string) map[string][]string {
	var restored map[string][]string
	for name, values := range header {
		if strings.HasPrefix(name, "Nats-") || slices.Contains(own, name) {
			continue
		}
		if original, renamed := strings.CutPrefix(name, Prefix); renamed {
			if startsWith(original, "Nats_") {
				original = original[:4] + "-" + original[5:]
			}
			name = Unescape(original)
		}
		if restored == nil {
			restored = make(map[string][]string, len(header))
		}
		restored[name] = values
	}
	return restored
}

func startsWith(name, prefix string) bool {
	return len(name) >= len(prefix) && strings.EqualFold(name[:len(prefix)], prefix)
}

// ValidName reports whether a header can have this name, in NATS and in HTTP alike.
func ValidName(name string) bool { return name != "" && !strings.ContainsFunc(name, notInName) }

func notInName(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func escapeName(name string) string {
	return percentEncode(name, func(_ int, r rune) bool { return notInName(r) })
}

// Escape makes any bytes a header value that arrives unchanged. Readable text stays as it is, but
// for % and spaces at either end; the rest is percent-encoded.
func Escape(text string) string {
	return percentEncode(text, func(i int, r rune) bool {
		return r == utf8.RuneError || !unicode.IsPrint(r) || r == ' ' && (i == 0 || i == len(text)-1)
	})
}

func percentEncode(text string, unsafe func(index int, r rune) bool) string {
	const hex = "0123456789ABCDEF"
	var out []byte
	copied := 0
	for i, r := range text {
		if r != '%' && !unsafe(i, r) {
			continue
		}
		_, n := utf8.DecodeRuneInString(text[i:])
		out, copied = append(out, text[copied:i]...), i+n
		for _, c := range []byte(text[i:copied]) {
			out = append(out, '%', hex[c>>4], hex[c&15])
		}
	}
	return string(out) + text[copied:]
}

// Unescape undoes Escape. A value that Escape cannot have written is returned as it is.
func Unescape(value string) string {
	if text, err := url.PathUnescape(value); err == nil {
		return text
	}
	return value
}

// Size returns the bytes of a message that count toward a server's max_payload. It is never too
// low, though a client may trim a value.
func Size(header nats.Header, body []byte) int {
	if len(header) == 0 {
		return len(body)
	}
	size := len("NATS/1.0\r\n\r\n") + len(body)
	for name, values := range header {
		for _, value := range values {
			size += len(name) + len(": \r\n") + len(value)
		}
	}
	return size
}
