package config

import (
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
)

// Past these bounds a file is refused at once.
const (
	maxFile      = 4 << 20
	maxDepth     = 32
	maxValues    = 500_000
	maxSubjects  = 20_000
	maxNamedFile = 1 << 20
	// maxExpanded bounds all that ${…} brings in, since one large value can be named many times.
	maxExpanded = 16 << 20
	maxProblems = 100
)

// Need says which values a command cannot do without. Where one is not needed, a ${…} in it may be
// unset and a file that it names may be missing; a stand-in then takes its place.
type Need uint8

// What commands need. NeedServer and NeedLimits can be combined with |.
const (
	// NeedAll is for running the file.
	NeedAll Need = 0
	// NeedServer is for talking to NATS: [nats], [embedded] and the routes' names. On its own, it
	// accepts a file with no route.
	NeedServer Need = 1
	// NeedLimits is for working with limits: all of each route but its sink.
	NeedLimits Need = 2
	// NeedNothing is for checking the file's form.
	NeedNothing Need = 4
)

// Options changes how a file is loaded. The zero value is right for running it.
type Options struct {
	Need Need
	// IgnoreOverrides leaves out the SHAPER_* and NATS_* variables.
	IgnoreOverrides bool
}

// Load reads and checks the file at path. It uses no network. Its error is always an *Error.
func Load(path string, opts Options) (*File, error) {
	data, err := readAtMost(path, maxFile)
	if errors.Is(err, fs.ErrNotExist) {
		err = errors.New(`there is no such file: name one with -c, or write one with "shaper init"`)
	}
	if err != nil {
		return nil, &Error{Problems: []Problem{{Path: path, Cause: err.Error()}}}
	}
	return Parse(path, data, opts)
}

// Parse is Load for a file whose content is at hand.
func Parse(path string, data []byte, opts Options) (*File, error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, &Error{Problems: []Problem{{Path: path, Cause: err.Error()}}}
	}
	found := &report{path: path, misplaced: map[string][]int{}}
	outside := &externals{dir: dir, need: opts.Need, files: map[string]fileResult{}}
	parseFile := parseWithVariables
	if opts.IgnoreOverrides {
		parseFile = parseLeniently
	}
	root, faults := parseFile(normalise(data))
	for _, fault := range faults {
		found.problems = append(found.problems, Problem{Path: path, Line: fault.line, Cause: fault.cause})
	}
	if root == nil {
		return nil, &Error{Problems: found.problems}
	}
	var doc document
	d := &decoder{report: found, externals: outside}
	d.decode(&doc, root, rootKey(), nil)
	b := &builder{report: found, opts: opts, sinks: sinkBuilder{report: found, dir: dir}}
	file := b.server(&doc)
	file.Worker.Routes = b.routes(&doc, file)
	file.Files = slices.Sorted(maps.Keys(outside.files))
	if problems := found.allProblems(&doc); len(problems) > 0 {
		return nil, &Error{Problems: problems, Files: file.Files}
	}
	file.Secrets = distinct(outside.secrets)
	file.Skipped = distinct(outside.skipped)
	file.Warnings = inLineOrder(found.warnings)
	file.Summaries = summarise(&doc)
	return file, nil
}

// builder makes a File of a decoded document, and reports the values that do not go together.
type builder struct {
	report *report
	opts   Options
	sinks  sinkBuilder
}

// distinct returns the texts sorted, each once, and without the empty one.
func distinct(texts []string) []string {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(texts))), func(s string) bool { return s == "" })
}
