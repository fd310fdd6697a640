package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// execute runs a command line on a file whose server is away, and returns all its output.
func execute(t *testing.T, line string) (status int, output string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "shaper.toml")
	natstest.Must(t, os.WriteFile(path, fmt.Appendf(nil, `nats.url = "nats://127.0.0.1:%d"
[[route]]
name = "sms"
source.subjects = ["sms.>"]
limit = [{ name = "pace", algorithm = "leaky_bucket", rate = "10/s" }]
sink = { type = "file", path = "-" }

[[route]]
name = "mail"
source.subjects = ["mail.>"]
limit = [{ algorithm = "leaky_bucket", rate = "10/s", key = "{subject.2}" }]
sink = { type = "file", path = "-" }
`, testkit.Port(t)), 0o600))
	var out strings.Builder
	root, words := newRootCommand(), strings.Split(line, " ")
	root.SetArgs(append([]string{words[0], "-c", path}, words[1:]...))
	root.SetOut(&out)
	root.SetErr(io.Discard)
	if err := root.ExecuteContext(t.Context()); err != nil {
		status = report(&out, err)
	}
	return status, out.String()
}

func TestEveryCommandHasAnExample(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(parent *cobra.Command) {
		for _, cmd := range parent.Commands() {
			if cmd.Name() != "help" && cmd.Name() != "completion" {
				if cmd.Short == "" || !strings.Contains(cmd.Example, cmd.CommandPath()) {
					t.Errorf("%s lacks a summary or an example", cmd.CommandPath())
				}
				visit(cmd)
			}
		}
	}
	visit(newRootCommand())
}

func TestCommandLines(t *testing.T) {
	for _, c := range []struct {
		status int
		says   string
		lines  []string
	}{
		{0, "Examples:", []string{"help", "help dlq", "help dlq list", "help pause sms"}},
		{2, `there is no command "nope"`, []string{"nope", "help nope", "dlq nope", "help dlq nope"}},
		{2, `did you mean "sms"?`, []string{"pause sns", "resume SMS", "purge s", "rate set smss 1/s", "rate unset sns"}},
		{2, "no keys", []string{"pause sms --key a"}},
		{1, "cannot reach NATS", []string{
			"status", "status --watch", "publish sms.a {}", "pause sms", "pause mail --key a", "resume sms", "purge sms",
			"rate set sms 1/s", "rate unset sms", "route list", "route delete sms", "dlq list", "dlq show", "dlq replay", "dlq purge",
		}},
		{0, "sms\nmail\n:4", []string{
			"__complete status ", "__complete pause ", "__complete resume ", "__complete purge ", "__complete rate set ",
			"__complete rate unset ", "__complete dlq replay --route ",
		}},
		{0, "pace\n:4", []string{"__complete rate set sms --limit "}},
		{0, ":4", []string{"__complete pause sms --key ", "__complete check ", "__complete publish ", "__complete dlq list --since "}},
		{0, ":0", []string{"__complete simulate --capture "}},
	} {
		for _, line := range c.lines {
			if status, output := execute(t, line); status != c.status || !strings.Contains(output, c.says) {
				t.Errorf("shaper %s: status %d, %q", line, status, output)
			}
		}
	}
}

// With a stand-in for the rate, an order for a limit with no name would reach no limit.
func TestRateNeedsTheLimitsVariables(t *testing.T) {
	path := filepath.Join(t.TempDir(), "shaper.toml")
	natstest.Must(t, os.WriteFile(path, []byte(`[[route]]
name = "sms"
source.subjects = ["sms.>"]
limit = [{ algorithm = "leaky_bucket", rate = "${UNSET_IN_THIS_TEST}" }]
sink = { type = "file", path = "-" }
`), 0o600))
	for _, line := range []string{"rate set sms 1/s", "rate unset sms"} {
		if status, output := execute(t, line+" -c "+path); status != 2 || !strings.Contains(output, "UNSET_IN_THIS_TEST") {
			t.Errorf("shaper %s: status %d, %q", line, status, output)
		}
	}
}
