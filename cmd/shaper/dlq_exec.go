package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/internal/term"
)

// mostMended is the largest body that --exec may write, and the largest that NATS can be set to take.
const mostMended = 64 << 20

// errCannotExec means that --exec would fail for every letter, so that the replay should end.
var errCannotExec = errors.New("the command of --exec could not be run")

// mendBody runs a shell command with a letter's body as its input, and makes its output the body.
// What the letter says reaches the command only as input and environment, never as shell text.
func mendBody(ctx context.Context, command string, stderr io.Writer, k *deadletter.Kept) error {
	shell, flag := "/bin/sh", "-c"
	if runtime.GOOS == "windows" {
		shell, flag = "cmd", "/C"
	}
	var body boundedBuffer
	process := exec.CommandContext(ctx, shell, flag, command) //nolint:gosec // Running the user's command is the point.
	process.Stdin, process.Stdout, process.Stderr = bytes.NewReader(k.Message.Body), &body, stderr
	process.WaitDelay = time.Second
	process.Env = append(os.Environ(), fmt.Sprint("SHAPER_LETTER=", k.Sequence))
	for name, value := range map[string]string{
		"ROUTE": k.Route, "REASON": string(k.Reason), "DETAIL": k.Detail, "SUBJECT": k.Message.Subject, "KEY": k.Message.Key,
	} {
		// An environment cannot hold NUL.
		process.Env = append(process.Env, "SHAPER_LETTER_"+name+"="+strings.ReplaceAll(value, "\x00", "\uFFFD"))
	}
	err := process.Run()
	// A shell exits with these when it cannot execute, or cannot find, the program.
	const notExecutable, notFound = 126, 127
	switch code := process.ProcessState.ExitCode(); {
	case code == notExecutable || code == notFound:
		return fmt.Errorf("%w: %w", errCannotExec, err)
	case body.overflowed:
		return fmt.Errorf("--exec wrote more than %s for number %d", term.Bytes(mostMended), k.Sequence)
	case err != nil:
		return fmt.Errorf("--exec failed for number %d: %w", k.Sequence, err)
	case len(body.data) == 0 && len(k.Message.Body) > 0:
		return fmt.Errorf("--exec wrote nothing for number %d; it must write the whole body to stdout", k.Sequence)
	}
	k.Message.Body = body.data
	return nil
}

// boundedBuffer keeps up to mostMended bytes, and then fails.
type boundedBuffer struct {
	data       []byte
	overflowed bool
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > mostMended {
		b.overflowed = true
		return 0, io.ErrShortWrite
	}
	b.data = append(b.data, p...)
	return len(p), nil
}
