package main

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/daemon"
)

func newRunCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "run",
		Short: "Run the worker",
		Long: `Run the file's routes until SIGTERM or Ctrl-C. That finishes the calls in flight, hands the
rest back and parks core messages; the status is 1 if any could not be stored. A second signal ends
the process at once.

The file is reloaded a second after it, or a file that it reads, last changed, and at once on
SIGHUP. A bad or missing file leaves the last good one in force. Changes to [nats], [embedded],
[admin] and log.format need a restart.`,
		Example: "  shaper run -c shaper.toml",
		Args:    cobra.ExactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			hangups := make(chan os.Signal, 1)
			signal.Notify(hangups, syscall.SIGHUP)
			// Otherwise a write to a closed stdout or stderr would kill the process, with all its routes.
			signal.Ignore(syscall.SIGPIPE)
			daemon.TuneGC()
			d, err := daemon.New(filePath(cmd), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			d.Version = buildVersion()
			if err = d.Run(cmd.Context(), hangups); err != nil {
				// Printing the error blocks if nobody reads stderr, and the process must end even so.
				time.AfterFunc(2*time.Second, func() { os.Exit(1) })
			}
			return err
		},
	}
}
