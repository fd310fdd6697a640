// Command shaper takes messages from NATS, paces them and forwards them.
//
// Each command has a file of its own, which only reads flags and prints; the work is done in packages
// under internal. The exit status is 2 for a wrong call or a bad file, and 1 for any other failure.
// Start at newRootCommand.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	_ "time/tzdata" // for a limit's timezone, on machines with no zone files

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/term"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// After the first signal the system's own handling is back, so a second one ends the process.
	context.AfterFunc(ctx, stop)
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		os.Exit(report(os.Stderr, err))
	}
}

// wrongCallError is a fault in how a command was called.
type wrongCallError struct{ error }

// wrongCall returns an error that exits with status 2. So does a *config.Error. Any other error
// from a command exits with 1.
func wrongCall(format string, args ...any) error { return wrongCallError{fmt.Errorf(format, args...)} }

// failedError is what a command returned, as opposed to cobra's refusal of the command line.
type failedError struct{ error }

func (e failedError) Unwrap() error { return e.error }

// report prints err and returns the exit status.
func report(w io.Writer, err error) int {
	_, failed := errors.AsType[failedError](err)
	_, wrong := errors.AsType[wrongCallError](err)
	_, badFile := errors.AsType[*config.Error](err)
	text := err.Error()
	if errors.Is(err, context.Canceled) {
		text = strings.Replace(text, context.Canceled.Error(), "interrupted", 1)
	}
	if !badFile { // a file's problems begin with file:line, for editors
		text = "shaper: " + text
	}
	for line := range strings.SplitSeq(text, "\n") {
		_, _ = fmt.Fprintln(w, term.Safe(line))
	}
	if !failed || wrong || badFile {
		return 2
	}
	return 1
}
