package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/connect"
	"github.com/shaper/shaper/internal/term"
)

// checkReport is what check --json prints.
type checkReport struct {
	Valid    bool             `json:"valid"`
	Errors   []config.Problem `json:"errors,omitempty"`
	Warnings []config.Problem `json:"warnings,omitempty"`
	Skipped  []string         `json:"skipped,omitempty"`
	Routes   []config.Summary `json:"routes,omitempty"`
}

func newCheckCommand() *cobra.Command {
	var skipEnv bool
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Check a file offline, and say what it allows",
		Long: `Check the file that -c names, with no network, and say in plain words what each route allows.
Every error is listed as file:line: cause, and makes the exit status 2. Warnings do not.`,
		Example: `  shaper check
  shaper check -c prod.toml --skip-env`,
		Args: cobra.ExactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			need := config.NeedAll
			if skipEnv {
				need = config.NeedNothing
			}
			file, err := loadFile(cmd, need)
			if err == nil && !skipEnv {
				if unusable := connect.Validate(file); unusable != nil {
					err = &config.Error{Problems: []config.Problem{{Path: file.Path, Cause: unusable.Error()}}}
				}
			}
			if bad, ok := errors.AsType[*config.Error](err); ok && wantsJSON(cmd) {
				return errors.Join(err, printJSON(cmd, checkReport{Errors: bad.Problems}))
			}
			switch {
			case err != nil:
				return err
			case wantsJSON(cmd):
				return printJSON(cmd, checkReport{Valid: true, Warnings: file.Warnings, Skipped: file.Skipped, Routes: file.Summaries})
			}
			return printCheck(cmd.OutOrStdout(), file)
		},
	}
	cmd.Flags().BoolVar(&skipEnv, "skip-env", false, "allow unset variables and missing secret files, as in CI")
	addJSONFlag(cmd)
	return cmd
}

func printCheck(w io.Writer, file *config.File) error {
	style := term.StyleFor(w)
	var out strings.Builder
	row := func(label, text string) {
		fmt.Fprintf(&out, "  %s%s\n", style.Dim(fmt.Sprintf("%-8s", label)), term.Safe(text))
	}
	for _, route := range file.Summaries {
		out.WriteString(style.Bold("route "+term.Safe(route.Name)) + "\n")
		if route.ID != route.Name {
			row("id", route.ID)
		}
		row("source", route.Source)
		for _, limit := range route.Limits {
			row("limit", strings.TrimPrefix(limit.Name+": ", ": ")+limit.Allows)
			for _, override := range limit.Overrides {
				row("", "but "+override)
			}
		}
		row("lines", route.Lines)
		if route.Lookup != "" {
			row("lookup", route.Lookup)
		}
		row("sink", route.Sink)
		row("retry", route.Retry)
		out.WriteString("\n")
	}
	for _, warning := range file.Warnings {
		warning.Cause = "warning: " + warning.Cause
		out.WriteString(style.Yellow(term.Safe(warning.String())) + "\n")
	}
	if len(file.Skipped) > 0 {
		fmt.Fprintf(&out, "Missing here, so not checked: %s\n", term.Safe(strings.Join(file.Skipped, ", ")))
	}
	server := "the NATS server that it is given"
	if file.UsesEmbedded() {
		server = "the embedded server at " + term.Safe(file.Embedded.Listen)
	}
	fmt.Fprintf(&out, "%s %s, on %s.\n", style.Green("The file is valid:"), term.Plural(len(file.Summaries), "route"), server)
	_, err := io.WriteString(w, out.String())
	return err
}
