package test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// TestScripts runs testdata/script/*.txtar. Each script has a rig of its own, in these variables:
//
//	SERVER   the URL of its NATS server, which has the stream JOBS on jobs.>
//	API      the URL of an API that answers 200, or the status in a path such as /status/400
//	ADMIN    the address of the admin listener of a worker that the script starts
//
// A file uses them as ${SERVER} and ${API}. One with no [nats] gets an embedded server on a free
// port. Besides those of testscript, and "exec shaper", there are these commands:
//
//	exits STATUS ARGS...     run shaper and require that exit status
//	await PATH REGEXP        wait until a page of the admin listener is 200 and matches
//	eventually REGEXP ARGS...  run shaper until its stdout matches
//	calls COUNT              wait for that many calls to the API, and print the path and body of each
//	stored STREAM            print the subject, headers and quoted body of each message of a stream
func TestScripts(t *testing.T) {
	t.Parallel()
	testscript.RunT(scriptT{t}, testscript.Params{
		Dir:   "testdata/script",
		Setup: setUpScript,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits":      scriptCommand(2, exits),
			"await":      scriptCommand(2, await),
			"eventually": scriptCommand(2, eventually),
			"calls":      scriptCommand(1, calls),
			"stored":     scriptCommand(1, stored),
		},
	})
}

// scriptT lets a script's setup reach the *testing.T that its rig needs.
type scriptT struct{ *testing.T }

func (t scriptT) Run(name string, f func(testscript.T)) {
	t.T.Run(name, func(t *testing.T) { f(scriptT{t}) })
}

func (scriptT) Verbose() bool { return testing.Verbose() }

type rigKey struct{}

func setUpScript(env *testscript.Env) error {
	r := newRig(env.T().(scriptT).T)
	r.api.Answer(func(w http.ResponseWriter, c call) {
		var status int
		if _, err := fmt.Sscanf(c.Path, "/status/%d", &status); err == nil {
			w.WriteHeader(status)
		}
	})
	admin := fmt.Sprint("127.0.0.1:", testkit.Port(r.t))
	env.Values[rigKey{}] = r
	env.Setenv("PATH", filepath.Dir(binary)+string(os.PathListSeparator)+env.Getenv("PATH"))
	env.Vars = append(env.Vars, raceOptions, "SERVER="+r.nats.ClientURL(), "API="+r.api.URL, "ADMIN="+admin,
		"SHAPER_ADMIN_LISTEN="+admin, "SHAPER_EMBEDDED_LISTEN=127.0.0.1:0")
	return nil
}

func scriptCommand(least int, do func(*testscript.TestScript, *rig, []string)) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, negated bool, args []string) {
		if negated || len(args) < least {
			ts.Fatalf("this command takes no ! and at least %d arguments", least)
		}
		do(ts, ts.Value(rigKey{}).(*rig), args)
	}
}

// poll fails the script, and not only its test, so that the script's log is shown.
func poll(ts *testscript.TestScript, ok func() (seen string, ok bool)) {
	for end := time.Now().Add(natstest.Timeout); ; time.Sleep(25 * time.Millisecond) {
		seen, done := ok()
		if done {
			return
		}
		if time.Now().After(end) {
			ts.Fatalf("gave up waiting; the last that was seen:\n%s", seen)
		}
	}
}

func exits(ts *testscript.TestScript, _ *rig, args []string) {
	got := "exit status 0"
	if err := ts.Exec("shaper", args[1:]...); err != nil {
		got = err.Error()
	}
	if got != "exit status "+args[0] {
		ts.Fatalf("%s, want %s", got, args[0])
	}
}

func await(ts *testscript.TestScript, _ *rig, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[1])
	poll(ts, func() (string, bool) {
		response, err := http.Get("http://" + ts.Getenv("ADMIN") + args[0])
		if err != nil {
			return err.Error(), false
		}
		defer response.Body.Close()
		page, _ := io.ReadAll(response.Body)
		return string(page), response.StatusCode == http.StatusOK && pattern.Match(page)
	})
}

func eventually(ts *testscript.TestScript, _ *rig, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[0])
	poll(ts, func() (string, bool) {
		err := ts.Exec("shaper", args[1:]...)
		return ts.ReadFile("stdout"), err == nil && pattern.MatchString(ts.ReadFile("stdout"))
	})
}

func calls(ts *testscript.TestScript, r *rig, args []string) {
	var count int
	_, err := fmt.Sscan(args[0], &count)
	ts.Check(err)
	poll(ts, func() (string, bool) { return fmt.Sprint(len(r.api.Calls()), " calls"), len(r.api.Calls()) >= count })
	var out strings.Builder
	for _, c := range r.api.Calls() {
		fmt.Fprintln(&out, c.Path, c.Body)
	}
	_, _ = io.WriteString(ts.Stdout(), out.String())
}

func stored(ts *testscript.TestScript, r *rig, args []string) {
	ctx, out := context.Background(), ts.Stdout()
	stream, err := r.js.Stream(ctx, args[0])
	ts.Check(err)
	state := stream.CachedInfo().State
	for left, next := state.Msgs, state.FirstSeq; left > 0; left-- {
		msg, err := stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject(">"))
		ts.Check(err)
		_, _ = fmt.Fprintf(out, "%s %v %q\n", msg.Subject, msg.Header, msg.Data)
		next = msg.Sequence + 1
	}
}
