package sinks

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/capture"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks/internal/sinktest"
)

func readLines(t *testing.T, path string) [][]byte {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return bytes.Split(bytes.TrimSuffix(text, []byte("\n")), []byte("\n"))
}

func TestFileIsSharedWithoutTornLines(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "out.jsonl")
	if err := os.WriteFile(path, []byte(`{"torn`), 0o600); err != nil {
		t.Fatal(err)
	}
	routes := []*sinktest.Rig{sinktest.Open(t, File{path}, nil), sinktest.Open(t, File{path}, nil)}
	body := strings.Repeat("\xff", 20_000)
	for i := range 200 {
		routes[i%2].Start(routes[i%2].Message("jobs.a", body))
	}
	for i := range 200 {
		sinktest.Expect(t, routes[i%2].Next().Answer, shaper.Delivered, "")
	}
	lines := readLines(t, path)
	sinktest.Equal(t, "lines", len(lines), 201)
	reader := capture.NewReader(bytes.NewReader(bytes.Join(lines[1:], []byte("\n"))))
	for range 200 {
		if line, err := reader.Read(); err != nil || string(line.Message.Body) != body {
			t.Fatalf("a line is spoilt: %v", err)
		}
	}
}

func TestFileWaitsForItsFolderAndFollowsRotation(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "later", "out.jsonl")
	r := sinktest.Open(t, File{path}, nil)
	sinktest.Expect(t, r.Job(), shaper.Outage, "out.jsonl")
	if err := os.Mkdir(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	sinktest.Expect(t, r.Job(), shaper.Delivered, "")
	if err := os.Rename(path, path+".1"); err != nil {
		t.Fatal(err)
	}
	sinktest.Expect(t, r.Job(), shaper.Delivered, "")
	sinktest.Equal(t, "lines since the rotation", len(readLines(t, path)), 1)
}

func TestFileGivesUpOnAPipeThatNobodyReads(t *testing.T) {
	read, write, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer read.Close()
	stdout := os.Stdout
	os.Stdout = write
	r := sinktest.Open(t, File{}, nil)
	os.Stdout = stdout

	r.Start(r.Message("jobs.a", strings.Repeat("x", 4<<20)))
	if _, err := read.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	other := sinktest.Open(t, File{filepath.Join(t.TempDir(), "out.jsonl")}, nil)
	sinktest.Expect(t, other.Job(), shaper.Delivered, "")
	r.Cancel()
	sinktest.Expect(t, r.Next().Answer, shaper.Unsent, "")
}

func TestFileOnAClosedPipeIsInAnOutage(t *testing.T) {
	read, write, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer write.Close()
	stdout := os.Stdout
	os.Stdout = write
	r := sinktest.Open(t, File{}, nil)
	os.Stdout = stdout

	sinktest.Expect(t, r.Job(), shaper.Delivered, "")
	read.Close()
	sinktest.Expect(t, r.Job(), shaper.Outage, "write")
	sinktest.Expect(t, r.Job(), shaper.Outage, "write")
}
