package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// externals reads and records what a file takes from variables and from other files.
type externals struct {
	// dir is the file's folder, as an absolute path.
	dir  string
	need Need

	// files holds what was read from each path, so that all uses of one see the same bytes.
	files   map[string]fileResult
	secrets []string
	// skipped names what was unset or unreadable, where the command can do without it.
	skipped []string
	// expandedBytes counts the bytes that ${…} has brought in.
	expandedBytes int
}

type fileResult struct {
	data []byte
	err  error
}

// expansion is a string with its ${…} replaced.
type expansion struct {
	text string
	// shown has the name of each ${…} in place of its value, so it is safe to print.
	shown string
	// complete is false if text has a stand-in for something that was skipped.
	complete bool
	// empty names a ${…} that has no default and whose value was empty.
	empty string
}

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// expand replaces each ${…} in written by its value, passed through quote. A ${…} inside a
// value is not replaced.
func (x *externals) expand(written string, k keySpec, quote func(string) string) (expansion, error) {
	var text, shown strings.Builder
	var faults []string
	complete, empty := true, ""
	for {
		before, rest, found := strings.Cut(written, "${")
		text.WriteString(before)
		shown.WriteString(before)
		if !found {
			break
		}
		if strings.HasSuffix(before, "$") { // $${ is a plain ${
			text.WriteString("{")
			shown.WriteString("{")
			written = rest
			continue
		}
		reference, after, closed := strings.Cut(rest, "}")
		name, _, _ := strings.Cut(reference, ":-")
		if !closed || strings.Contains(reference, "${") || !variableName.MatchString(name) && !strings.HasPrefix(name, "file:") {
			return expansion{}, errors.New("a ${ must start ${NAME}, ${NAME:-default} or ${file:PATH}; write $${ for a plain ${")
		}
		if strings.HasPrefix(name, "file:") && placeholderStart.MatchString(name) {
			return expansion{}, errFilePerKey
		}
		value, err := x.valueOf(reference)
		switch {
		case err != nil && x.skip(k, "${"+name+"}"):
			value, complete = standIn(text.String(), after, k), false
		case err != nil:
			faults = append(faults, err.Error())
		case value == "" && name == reference:
			empty = "${" + name + "}"
		case k.secret:
			x.secrets = append(x.secrets, value)
		}
		x.expandedBytes += len(value)
		if x.expandedBytes > maxExpanded {
			return expansion{}, fmt.Errorf("variables and files may bring in at most %s in all", formatSize(maxExpanded))
		}
		text.WriteString(quote(value))
		shown.WriteString("${" + name + "}")
		written = after
	}
	if faults != nil {
		return expansion{}, errors.New(strings.Join(faults[:min(len(faults), 10)], "; "))
	}
	return expansion{text.String(), shown.String(), complete, empty}, nil
}

// valueOf returns the value of what stands between ${ and }.
func (x *externals) valueOf(reference string) (string, error) {
	name, fallback, hasFallback := strings.Cut(reference, ":-")
	var value string
	var err error
	if file, ok := strings.CutPrefix(name, "file:"); ok {
		var data []byte
		data, err = x.readFile(x.resolve(file))
		value = strings.TrimRight(strings.TrimPrefix(string(data), "\uFEFF"), "\r\n")
	} else if value, ok = os.LookupEnv(name); !ok {
		err = fmt.Errorf("the variable %s is not set", name)
	}
	if hasFallback && value == "" && (err == nil || variableName.MatchString(name) || errors.Is(err, fs.ErrNotExist)) {
		return fallback, nil
	}
	return value, err
}

// skip reports whether the command can do without k's value, and if so notes what it lacks.
func (x *externals) skip(k keySpec, what string) bool {
	if x.need == NeedAll || x.need&k.need != 0 {
		return false
	}
	x.skipped = append(x.skipped, what)
	return true
}

// standIn returns text that fits between before and after, so that the rest can still be checked.
func standIn(before, after string, k keySpec) string {
	switch {
	case strings.HasPrefix(after, "://"):
		return "https"
	case before == "" && k.use == "url":
		return "https://unset.invalid"
	case strings.HasSuffix(before, ":"):
		return "1"
	case k.use == "url":
		return "unset.invalid"
	}
	return "unset"
}

// resolve makes a path absolute: a relative one starts in the file's folder, and ~ is the home folder.
func (x *externals) resolve(path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		if home, err := os.UserHomeDir(); err == nil {
			return filepath.Join(home, rest)
		}
	}
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(x.dir, path)
}

// readFile reads a file that the configuration names. One that is missing is remembered too, since
// its arrival calls for a reload.
func (x *externals) readFile(path string) ([]byte, error) {
	r, ok := x.files[path]
	if !ok {
		r.data, r.err = readAtMost(path, maxNamedFile)
		if r.err != nil {
			r.err = fmt.Errorf("cannot read %q: %w", path, r.err)
		}
		x.files[path] = r
	}
	return r.data, r.err
}

// readAtMost reads a file, and refuses one past limit without reading the rest. Its errors leave
// out the path.
func readAtMost(path string, limit int64) (data []byte, err error) {
	file, err := os.Open(path)
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(file, limit+1))
		_ = file.Close()
	}
	if inPath, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, inPath.Err
	}
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("the file is larger than the limit of %s", formatSize(limit))
	}
	return data, err
}
