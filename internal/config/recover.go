package config

import (
	"bytes"
	"errors"
	"regexp"
)

// maxSyntaxErrors bounds how often a file is parsed again.
const maxSyntaxErrors = 5

// assignment matches the start of a line that gives a key its value.
var assignment = regexp.MustCompile(`^[ \t]*[\w.-]+[ \t]*=`)

// parseLeniently parses a file, and goes on past a syntax error that lies in the value of a one-line
// key = value, so that such an error hides no others. The node of that value has the kind Invalid. After
// any other syntax error nothing can be trusted, and the root is nil.
func parseLeniently(data []byte) (root *node, faults []*syntaxError) {
	invalid := map[int]bool{}
	for {
		root, err := parse(data, invalid)
		fault, failed := errors.AsType[*syntaxError](err)
		if !failed {
			return root, faults
		}
		mended, ok := blankValue(data, fault.line, invalid)
		if ok || len(faults) == 0 { // An error that cannot be isolated may only follow from an earlier one.
			faults = append(faults, fault)
		}
		if !ok || len(faults) == maxSyntaxErrors {
			return nil, faults
		}
		data, invalid[fault.line] = mended, true
	}
}

// blankValue returns data with a harmless value on a line. It fails unless a key = value starts there.
func blankValue(data []byte, line int, invalid map[int]bool) ([]byte, bool) {
	lines := bytes.SplitAfterN(data, []byte("\n"), line+1)
	if line > len(lines) || invalid[line] {
		return nil, false
	}
	key := assignment.Find(lines[line-1])
	if key == nil {
		return nil, false
	}
	lines[line-1] = append(bytes.Clone(key), " 0\n"...)
	if _, err := parse(bytes.Join(lines[:line], nil), nil); err != nil {
		return nil, false
	}
	return bytes.Join(lines, nil), true
}
