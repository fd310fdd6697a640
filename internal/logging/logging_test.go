package logging

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/config"
)

func TestSecretsAreBlankedFromEveryPart(t *testing.T) {
	t.Parallel()
	const secret = `hunter"2/ x`
	var out bytes.Buffer
	log := New(&out, &config.File{Secrets: []string{"1", "hunt", secret}})
	log.With(zap.String("early", secret)).Info("said "+secret,
		zap.Error(fmt.Errorf("get %q", secret)), zap.Strings("list", []string{secret}),
		zap.ByteString("bytes", []byte(secret)), zap.Stringer("url", &url.URL{RawQuery: url.QueryEscape(secret)}), zap.Int("n", 1))
	log.Flush()
	if !json.Valid(out.Bytes()) || strings.Contains(out.String(), "hunt") || strings.Contains(out.String(), "]er") ||
		strings.Count(out.String(), "[hidden]") != 6 || !strings.Contains(out.String(), `"n":1`) {
		t.Error(out.String())
	}
}

func TestLevelAndSecretsChangeLive(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	log := New(&out, &config.File{Log: config.Log{Level: "warn", Format: "console"}})
	child := log.Named("route")
	child.Info("unseen")
	log.SetLevel("debug")
	log.Hide([]string{"rotated"})
	child.Debug("rotated \x1b[2J")
	log.Flush()
	if got := out.String(); strings.Contains(got, "unseen") || !strings.HasSuffix(got, `DEBUG  route  [hidden] \x1b[2J`+"\n") {
		t.Errorf("%q", got)
	}
}

func TestMaskedErrorKeepsItsCause(t *testing.T) {
	t.Parallel()
	err := NewMask([]string{"hunter2"}).Error(fmt.Errorf("hunter2: %w", io.EOF))
	if err.Error() != "[hidden]: EOF" || !errors.Is(err, io.EOF) {
		t.Error(err)
	}
}

func TestLinesForAClosedLogAreCounted(t *testing.T) {
	t.Parallel()
	reader, writer := io.Pipe()
	_ = reader.Close()
	log := New(writer, &config.File{})
	log.Info("one")
	log.Info("two")
	log.Flush()
	if log.Dropped() != 2 {
		t.Errorf("%d lines were counted, want 2", log.Dropped())
	}
}
