package config

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/shaper/shaper/algorithms"
)

// readLiteral reads a number or boolean as text. A quoted value is accepted only if it comes from a
// variable, since a variable can give nothing but text.
func (t *text) readLiteral(d *decoder, n *node, k keySpec, kind unstable.Kind, want string) error {
	switch {
	case n.kind == kind:
		t.v = n.plain()
		return nil
	case n.kind == unstable.String && (n.verbatim || strings.Contains(n.text, "${") || k.lookup && strings.Contains(n.text, "{lookup")):
		k.required = true
		err := t.read(d, n, k)
		t.v = strings.TrimSpace(t.v)
		return err
	case n.kind == unstable.String:
		return fmt.Errorf("must be %s, with no quotes, not %s", want, n.example())
	case n.kind == unstable.Table || n.kind == unstable.Array:
		return fmt.Errorf("must be %s, not %s", want, n.typeName())
	}
	return fmt.Errorf("must be %s, not %s", want, n.text)
}

// plain returns a single value's text, with a number in decimal and free of TOML's underscores.
func (n *node) plain() string {
	if n.kind != unstable.Integer && n.kind != unstable.Float {
		return n.text
	}
	if i, err := strconv.ParseInt(n.text, 0, 64); err == nil {
		return strconv.FormatInt(i, 10)
	}
	return strings.TrimPrefix(strings.ReplaceAll(n.text, "_", ""), "+")
}

// wholeNumber is an integer.
type wholeNumber struct {
	text
	n int64
}

func (w *wholeNumber) read(d *decoder, n *node, k keySpec) (err error) {
	if err = w.readLiteral(d, n, k, unstable.Integer, "a whole number"); err != nil || w.lookedUp {
		return err
	}
	w.n, err = parseWhole(w.v, k)
	return err
}

func parseWhole(text string, k keySpec) (int64, error) {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if errors.Is(err, strconv.ErrRange) {
		return 0, fmt.Errorf("%.80s is out of range", text)
	} else if err != nil {
		return 0, fmt.Errorf("must be a whole number, not %.80q", text)
	}
	if least, ok := bound(k.min); ok && n < least {
		return 0, fmt.Errorf("must be at least %d, not %d", least, n)
	}
	if most, ok := bound(k.max); ok && n > most {
		return 0, fmt.Errorf("must be at most %d, not %d", most, n)
	}
	return n, nil
}

// boolean is true or false.
type boolean struct {
	text
	on bool
}

func (f *boolean) read(d *decoder, n *node, k keySpec) error {
	if err := f.readLiteral(d, n, k, unstable.Bool, "true or false"); err != nil {
		return err
	}
	f.on = fold(f.v) == "true"
	if !f.on && fold(f.v) != "false" {
		return fmt.Errorf("must be true or false, not %.80q", f.v)
	}
	return nil
}

// duration is a time above zero, or one of its key's words. With the tag min:"0" it may be zero.
type duration struct {
	text
	d time.Duration
}

func (t *duration) read(d *decoder, n *node, k keySpec) (err error) {
	if n.kind == unstable.Integer || n.kind == unstable.Float {
		return fmt.Errorf(`%s needs a unit, as in "%[2]ss" or "%[2]sms"`, n.text, n.plain())
	}
	if err = t.text.read(d, n, k); err != nil || !t.usable() {
		return err
	}
	if found, ok := findWord(t.v, k); ok {
		t.v = found
		return nil
	}
	t.d, err = algorithms.ParseDuration(t.v)
	switch {
	case err != nil && len(k.words) > 0:
		return fmt.Errorf("%w; or write %q", err, k.words[0])
	case err == nil && t.d == 0 && k.min != "0":
		return errors.New("must be above zero: leave it out for the default")
	}
	return err
}

// rate is COUNT/PERIOD.
type rate struct {
	text
	r algorithms.Rate
}

func (r *rate) read(d *decoder, n *node, k keySpec) (err error) {
	if n.kind == unstable.Integer || n.kind == unstable.Float {
		return fmt.Errorf(`%s needs a period, as in "%[2]s/s" or "%[2]s/minute"`, n.text, n.plain())
	}
	k.required = true
	if err = r.text.read(d, n, k); err == nil && r.usable() && !r.lookedUp {
		r.r, err = algorithms.ParseRate(r.v)
	} else {
		r.r = algorithms.Rate{Count: 1, Period: time.Second} // the stand-in, should it be unknown
	}
	return err
}

// size is a number of bytes.
type size struct {
	text
	bytes int64
}

func (s *size) read(d *decoder, n *node, k keySpec) (err error) {
	if n.kind == unstable.Integer {
		s.v = n.plain()
	} else if err = s.text.read(d, n, k); err != nil || !s.usable() {
		return err
	}
	s.bytes, err = parseSize(s.v)
	return err
}

// limitKey is one value of a limit's key, which may be empty. It can be written as a whole number.
type limitKey struct{ text }

func (e *limitKey) read(d *decoder, n *node, k keySpec) error {
	if n.kind == unstable.Integer {
		e.v = n.plain()
		return nil
	}
	k.emptiable = true
	return e.text.read(d, n, k)
}

// scalar is text, a number or a boolean, to be compared with JSON.
type scalar struct {
	text
	json any
}

func (s *scalar) read(d *decoder, n *node, k keySpec) (err error) {
	if n.kind != unstable.String {
		s.json, err = n.literal()
		return err
	}
	k.emptiable = true
	err = s.text.read(d, n, k)
	s.json = s.v
	return err
}

// literal returns a number or boolean as JSON can carry it.
func (n *node) literal() (any, error) {
	switch n.kind {
	case unstable.Bool:
		return n.text == "true", nil
	case unstable.Integer:
		return parseWhole(n.plain(), keySpec{})
	case unstable.Float:
		f, err := strconv.ParseFloat(n.plain(), 64)
		if err != nil || math.IsInf(f, 0) || math.IsNaN(f) {
			return nil, fmt.Errorf("JSON has no number %s", n.text)
		}
		return f, nil
	}
	return nil, fmt.Errorf("must be text, a number, true or false, not %s", n.typeName())
}
