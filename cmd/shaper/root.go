package main

import (
	"cmp"
	"fmt"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set for a release, with -ldflags "-X main.version=v1.2.3".
var version string

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "shaper",
		Short: "Take messages from NATS, pace them and forward them",
		Example: `  shaper init
  shaper run -c shaper.toml`,
		Version:       buildVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("shaper {{.Version}}\n")
	root.PersistentFlags().StringP("config", "c", "shaper.toml", "the `file` that describes the routes")
	cobra.CheckErr(root.MarkPersistentFlagFilename("config", "toml"))
	root.SetFlagErrorFunc(withHelpHint)
	// Besides -c, only simulate and send take the name of a file.
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	simulate := newSimulateCommand()
	simulate.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveDefault)
	root.AddCommand(
		newDemoCommand(),
		newSendCommand(),
		newRunCommand(),
		newInitCommand(),
		newCheckCommand(),
		newPublishCommand(),
		newStatusCommand(),
		newTraceCommand(),
		newHistoryCommand(),
		newQueueCommand(),
		newWaitCommand(),
		newPauseCommand(),
		newResumeCommand(),
		newPurgeCommand(),
		newRateCommand(),
		newLookupCommand(),
		newRouteCommand(),
		newDLQCommand(),
		simulate,
	)
	root.InitDefaultCompletionCmd()
	standardise(root)
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = helpTopic
	return root
}

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(version, info.Main.Version)
	}
	return cmp.Or(version, "(devel)")
}

// standardise makes a command and its subcommands report errors alike: a wrong call is one sentence,
// and a failure is wrapped in failedError.
func standardise(cmd *cobra.Command) {
	if !cmd.Runnable() {
		cmd.Args = noSuchCommand
		cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	} else if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			if err := check(cmd, args); err != nil {
				return fmt.Errorf("%w; the form is: %s", err, cmd.UseLine())
			}
			return nil
		}
	}
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			if err := run(cmd, args); err != nil {
				return failedError{err}
			}
			return nil
		}
	}
	for _, child := range cmd.Commands() {
		standardise(child)
	}
}

func noSuchCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	var names []string
	for _, child := range cmd.Commands() {
		if child.IsAvailableCommand() {
			names = append(names, child.Name())
		}
	}
	return noSuch("command", args[0], names)
}

// helpTopic refuses to give help on a command that does not exist.
func helpTopic(help *cobra.Command, args []string) error {
	cmd, rest, err := help.Root().Find(args)
	if err != nil || !cmd.HasSubCommands() {
		return err
	}
	return noSuchCommand(cmd, rest)
}

func withHelpHint(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w; see %q", err, cmd.CommandPath()+" --help")
}
