package admin_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// browser is one tab of a headless Chromium, driven by the DevTools protocol over a pipe. An uncaught
// error or a breach of the content policy fails the test.
type browser struct {
	t        *testing.T
	commands *os.File
	replies  *os.File
	reader   *bufio.Reader
	session  string
	lastID   int
}

type params map[string]any

func startBrowser(t *testing.T) *browser {
	t.Helper()
	chromium, err := exec.LookPath("chromium")
	if err != nil || runtime.GOOS == "windows" {
		t.Skip("the dashboard is tested in a real browser, and chromium is not on PATH")
	}
	// Not t.TempDir, which fails the test if a child of Chromium's still writes there.
	profile, err := os.MkdirTemp("", "chromium") //nolint:usetesting // See above.
	natstest.Must(t, err)
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + profile, "--remote-debugging-pipe",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // It does not start as root otherwise.
	}
	theirIn, commands, inErr := os.Pipe()
	replies, theirOut, outErr := os.Pipe()
	natstest.Must(t, inErr, outErr)
	cmd := testkit.Command(chromium, args...)
	cmd.ExtraFiles = []*os.File{theirIn, theirOut}
	natstest.Must(t, cmd.Start(), theirIn.Close(), theirOut.Close())
	t.Cleanup(func() {
		_, _ = commands.Close(), replies.Close() // Chromium exits when its pipe closes.
		defer time.AfterFunc(5*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
		_, _ = cmd.Wait(), os.RemoveAll(profile)
	})

	b := &browser{t: t, commands: commands, replies: replies, reader: bufio.NewReader(replies)}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", params{"url": "about:blank"}, &tab)
	b.call("Target.attachToTarget", params{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	b.call("Runtime.enable", nil, nil)
	b.call("Log.enable", nil, nil)
	b.call("Emulation.setScrollbarsHidden", params{"hidden": true}, nil)
	b.call("Emulation.setFocusEmulationEnabled", params{"enabled": true}, nil)
	return b
}

func (b *browser) call(method string, p params, result any) {
	b.t.Helper()
	b.lastID++
	command, err := json.Marshal(struct {
		ID      int    `json:"id"`
		Method  string `json:"method"`
		Params  params `json:"params,omitempty"`
		Session string `json:"sessionId,omitempty"`
	}{b.lastID, method, p, b.session})
	natstest.Must(b.t, err, b.replies.SetReadDeadline(time.Now().Add(2*natstest.Timeout)))
	_, err = b.commands.Write(append(command, 0))
	natstest.Must(b.t, err)
	for {
		data, err := b.reader.ReadBytes(0)
		natstest.Must(b.t, err)
		var reply struct {
			ID            int
			Method        string
			Result, Error json.RawMessage
			Params        struct{ Entry struct{ Source string } }
		}
		natstest.Must(b.t, json.Unmarshal(data[:len(data)-1], &reply))
		switch {
		case reply.Method == "Runtime.exceptionThrown", reply.Params.Entry.Source == "security":
			b.t.Fatalf("in the browser: %s", data)
		case reply.ID != b.lastID:
		case reply.Error != nil:
			b.t.Fatalf("%s: %s", method, reply.Error)
		case result == nil:
			return
		default:
			natstest.Must(b.t, json.Unmarshal(reply.Result, result))
			return
		}
	}
}

// eval returns the value of a JavaScript expression as text. $ is document.querySelector.
func (b *browser) eval(expression string) string {
	b.t.Helper()
	var reply struct {
		Result           struct{ Value string }
		ExceptionDetails json.RawMessage
	}
	script := "(async ($) => String(await (" + expression + ")))((s) => document.querySelector(s))"
	b.call("Runtime.evaluate", params{"expression": script, "awaitPromise": true}, &reply)
	if reply.ExceptionDetails != nil {
		b.t.Fatalf("%s: %s", expression, reply.ExceptionDetails)
	}
	return reply.Result.Value
}

func (b *browser) want(expression, value string) {
	b.t.Helper()
	if got := b.eval(expression); got != value {
		b.t.Errorf("%s is %q, want %q", expression, got, value)
	}
}

// open loads a page afresh, even if only its fragment differs from the last one's.
func (b *browser) open(url string, width int) {
	b.t.Helper()
	b.call("Emulation.setDeviceMetricsOverride", params{"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false}, nil)
	b.call("Page.navigate", params{"url": "about:blank"}, nil)
	b.call("Page.navigate", params{"url": url}, nil)
	b.await("#link", "live")
}

// await waits until the text of an element has all the parts, and returns that text.
func (b *browser) await(selector string, parts ...string) string {
	b.t.Helper()
	for deadline := time.Now().Add(natstest.Timeout); ; time.Sleep(100 * time.Millisecond) {
		text, missing := b.eval(fmt.Sprintf(`$(%q)?.innerText.replace(/\s+/g, " ") ?? ""`, selector)), ""
		for _, part := range parts {
			if !strings.Contains(text, part) {
				missing = part
			}
		}
		if missing == "" {
			wantNone(b.t, text, "NaN", "undefined", "null", "[object", "Invalid Date")
			return text
		}
		if time.Now().After(deadline) {
			b.t.Fatalf("%s lacks %q: %s", selector, missing, text)
		}
	}
}

// press presses Tab or Enter.
func (b *browser) press(key string) {
	b.t.Helper()
	code := map[string]int{"Tab": 9, "Enter": 13}[key]
	b.call("Input.dispatchKeyEvent", params{"type": "keyDown", "key": key, "windowsVirtualKeyCode": code, "text": string(rune(code))}, nil)
	b.call("Input.dispatchKeyEvent", params{"type": "keyUp", "key": key, "windowsVirtualKeyCode": code}, nil)
}

// tabTo presses Tab until an element that matches the selector has the focus.
func (b *browser) tabTo(selector string) {
	b.t.Helper()
	for range 30 {
		if b.eval(fmt.Sprintf("document.activeElement.matches(%q)", selector)) == "true" {
			return
		}
		b.press("Tab")
	}
	b.t.Fatalf("the keyboard does not reach %s", selector)
}

// look checks that the page needs no sideways scrolling, and saves a picture of it if SHAPER_SCREENSHOTS
// names a folder.
func (b *browser) look(name string) {
	b.t.Helper()
	b.want("document.documentElement.scrollWidth <= innerWidth", "true")
	folder := os.Getenv("SHAPER_SCREENSHOTS")
	if folder == "" {
		return
	}
	var picture struct{ Data []byte }
	b.call("Page.captureScreenshot", params{"captureBeyondViewport": true}, &picture)
	natstest.Must(b.t, os.WriteFile(filepath.Join(folder, name+".png"), picture.Data, 0o600))
}
