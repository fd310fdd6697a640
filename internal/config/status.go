package config

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// statusRange is one HTTP status, a class such as "5xx", or a range such as "500-504".
type statusRange struct {
	text
	first, last int
}

var statusForm = regexp.MustCompile(`^[1-5](xx|\dx|\d\d( *- *[1-5]\d\d)?)$`)

func (s *statusRange) read(d *decoder, n *node, k keySpec) error {
	if n.kind == unstable.Integer {
		status, err := parseWhole(n.plain(), k)
		s.first, s.last = int(status), int(status)
		return err
	}
	if err := s.text.read(d, n, k); err != nil {
		return err
	}
	written := strings.ToLower(strings.TrimSpace(s.v))
	first, last, isRange := strings.Cut(strings.ReplaceAll(written, " ", ""), "-")
	if !isRange {
		first, last = strings.ReplaceAll(written, "x", "0"), strings.ReplaceAll(written, "x", "9")
	}
	// statusForm refuses whatever these cannot read.
	from, _ := strconv.Atoi(first)
	to, _ := strconv.Atoi(last)
	if !statusForm.MatchString(written) || from > to {
		return fmt.Errorf(`%.80q is not a status such as 429, a class such as "5xx" or a range such as "500-504"`, s.v)
	}
	s.first, s.last = from, to
	return nil
}

func (*statusRange) schema(k keySpec) *schema { return anyOf(integer(k), typed("string")) }

// statuses lists every status in the ranges.
func statuses(ranges list[statusRange]) (all []int) {
	for _, r := range ranges.items {
		for status := r.first; status <= r.last; status++ {
			all = append(all, status)
		}
	}
	return all
}
