package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/message"
)

// fieldWriter returns a function that writes a name and a value on one line, unless the value is empty.
func fieldWriter(text *strings.Builder, style term.Style) func(name, value string) {
	return func(name, value string) {
		if value != "" {
			fmt.Fprintf(text, "%s %s\n", style.Dim(fmt.Sprintf("%-10s", name)), term.Safe(value))
		}
	}
}

// writeContent writes a message's headers and body for a person to read.
func writeContent(text *strings.Builder, style term.Style, m *message.Message) {
	field := fieldWriter(text, style)
	for _, name := range slices.Sorted(maps.Keys(m.Header)) {
		for _, value := range m.Header[name] {
			field("Header", name+": "+value)
		}
	}
	field("Body", term.Bytes(len(m.Body)))
	// The indent keeps a body from posing as the fields of another message.
	for line := range strings.Lines(string(m.Body)) {
		fmt.Fprintln(text, " ", term.Safe(strings.TrimSuffix(line, "\n")))
	}
}

// exactContent is a message's headers and body in JSON.
type exactContent struct {
	Headers map[string][]exactText `json:"headers,omitempty"`
	Body    *exactText             `json:"body,omitempty"`
}

func contentOf(m *message.Message) exactContent {
	content := exactContent{map[string][]exactText{}, new(exactText(m.Body))}
	for name, values := range m.Header {
		for _, value := range values {
			content.Headers[name] = append(content.Headers[name], exactText(value))
		}
	}
	return content
}
