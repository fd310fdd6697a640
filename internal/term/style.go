// Package term writes for people at a terminal: colour, tables, numbers, a progress bar, and
// users' text made harmless.
//
// Escape sequences are written only to a terminal. Any text that came from a user or an API must pass
// through Safe or Short before it is printed.
package term

import (
	"os"

	"golang.org/x/term"
)

// IsTerminal reports whether stream, a reader or a writer, is a terminal.
func IsTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Style colours text. The zero Style leaves it plain.
type Style struct{ on bool }

// StyleFor returns a Style that colours only if stream is a terminal and the user has not said no.
func StyleFor(stream any) Style {
	return Style{on: IsTerminal(stream) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// On reports whether escape sequences may be written.
func (s Style) On() bool { return s.on }

// Bold is for headings.
func (s Style) Bold(text string) string { return s.paint("1", text) }

// Dim is for what matters least.
func (s Style) Dim(text string) string { return s.paint("2", text) }

// Red is for a fault.
func (s Style) Red(text string) string { return s.paint("31", text) }

// Green is for what is well.
func (s Style) Green(text string) string { return s.paint("32", text) }

// Yellow is for a warning.
func (s Style) Yellow(text string) string { return s.paint("33", text) }

// Cyan is for what is neither good nor bad.
func (s Style) Cyan(text string) string { return s.paint("36", text) }

func (s Style) paint(code, text string) string {
	if !s.on || text == "" {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[0m"
}
