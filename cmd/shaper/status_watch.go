package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	terminal "golang.org/x/term"

	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/internal/timer"
)

// watchStatus looks every second. Only the first look's error ends it: after that, a server that has
// gone is itself the news.
func watchStatus(cmd *cobra.Command, look func(io.Writer) error) error {
	out := cmd.OutOrStdout()
	for first := true; ; first = false {
		var frame strings.Builder
		_, _ = fmt.Fprintln(&frame, time.Now().Format(time.TimeOnly))
		err := look(&frame)
		switch {
		case cmd.Context().Err() != nil:
			return nil
		case err != nil && first:
			return err
		case err != nil && wantsJSON(cmd):
			report(cmd.ErrOrStderr(), err)
		case err != nil:
			report(&frame, err)
		}
		if !wantsJSON(cmd) {
			if _, err := io.WriteString(out, redraw(out, frame.String())); err != nil {
				return err
			}
		}
		if !timer.Sleep(cmd.Context(), time.Second) {
			return nil
		}
	}
}

// redraw returns what shows a frame: on a terminal in place of the last one, and cut to fit.
func redraw(out io.Writer, frame string) string {
	file, ok := out.(*os.File)
	if !ok {
		return frame + "\n"
	}
	width, height, err := terminal.GetSize(int(file.Fd()))
	if err != nil || width == 0 {
		return frame + "\n"
	}
	screen := "\x1b[H\x1b[J" // Go to the top, and erase from there.
	for line := range strings.SplitSeq(strings.TrimSuffix(frame, "\n"), "\n") {
		if height -= 1 + max(term.Width(line)-1, 0)/width; height < 1 {
			return screen + "… name a route to see more"
		}
		screen += line + "\n"
	}
	return screen
}
