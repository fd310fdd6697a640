package term

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/term"
)

// Screen is output whose last lines can be drawn again. Any goroutine may use it. It keeps the first
// error of its writer for Err.
type Screen struct {
	out  io.Writer
	live bool

	mu sync.Mutex
	// shown is the number of lines that the next write replaces.
	shown int
	err   error
}

// NewScreen returns a Screen that writes to out.
func NewScreen(out io.Writer) *Screen {
	return &Screen{out: out, live: IsTerminal(out) && os.Getenv("TERM") != "dumb"}
}

// Live reports whether Show writes anything, which it does only on a terminal.
func (s *Screen) Live() bool { return s.live }

// Columns returns the terminal's present width, or 80 if that is unknown.
func (s *Screen) Columns() int {
	var columns int
	if file, ok := s.out.(*os.File); ok {
		columns, _, _ = term.GetSize(int(file.Fd()))
	}
	if columns <= 0 {
		return 80
	}
	return columns
}

// Show writes whole lines that the next write replaces.
func (s *Screen) Show(text string) {
	if s.live {
		s.mu.Lock()
		defer s.mu.Unlock()
		// A line that wrapped would spoil the count, so wrapping is off meanwhile.
		s.printLocked("\x1b[?7l" + text + "\x1b[?7h")
		s.shown = strings.Count(text, "\n")
	}
}

// Print writes text that stays.
func (s *Screen) Print(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.printLocked(text)
}

func (s *Screen) printLocked(text string) {
	if s.shown > 0 {
		text = fmt.Sprintf("\x1b[%dF\x1b[J", s.shown) + text
	}
	_, err := io.WriteString(s.out, text)
	s.shown, s.err = 0, cmp.Or(s.err, err)
}

// Write is Print as an io.Writer.
func (s *Screen) Write(text []byte) (int, error) {
	s.Print(string(text))
	return len(text), s.Err()
}

// Err returns the first error of any write.
func (s *Screen) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}
