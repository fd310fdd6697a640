package test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/shaper/shaper/"

// layers lists every package from the bottom up, each with those in folders below it. None may import
// from a layer above its own.
var layers = [][]string{
	{"algorithms", "message", "stats", "internal/stored", "internal/table"},
	{"internal/descriptors", "internal/jsonpath", "internal/nonblock", "internal/spelling", "internal/subject", "internal/term", "internal/timer"},
	{"internal/template", "internal/natsmsg", "internal/logqueue", "internal/rules", "internal/timing"},
	{"internal/chart", "internal/jsonstream", "internal/trend"},
	{"internal/budget", "internal/receiver"},
	{"internal/checkpoint", "internal/lookup"},
	{"internal/schedule"},
	{"internal/store", "internal/handover", "internal/relay"},
	{"internal/inquiry", "internal/capture"},
	{"shaper"},
	{"sources", "sinks"},
	{"internal/support", "internal/overview", "internal/publish", "internal/simulate"},
	{"internal/config"},
	{"internal/connect", "internal/embedded", "internal/admin", "internal/logging"},
	{"internal/daemon", "internal/send"},
	{"internal/demo"},
	{"cmd"},
	// What only tests use is on top, so that the product cannot import it.
	{"internal/testkit", "internal/natstest", "internal/proptest", "sinks/internal/sinktest", "test"},
}

// storage is what the packages that only calculate must do without, so that they can run in a simulation.
var storage = []string{"internal/store", "github.com/nats-io"}

// bans lists what a package must not depend on, directly or through others, whatever the layers allow.
var bans = map[string][]string{
	"algorithms":        storage,
	"internal/budget":   storage,
	"internal/receiver": storage,
	"internal/schedule": storage,
	"internal/timing":   storage,
	"sources":           {"sinks"},
	"sinks":             {"sources"},
}

func within(pkg string, trees ...string) bool {
	return slices.ContainsFunc(trees, func(tree string) bool { return pkg == tree || strings.HasPrefix(pkg, tree+"/") })
}

// layerOf returns the layer of the nearest folder that is listed, or -1 if none is.
func layerOf(pkg string) int {
	for ; pkg != "."; pkg = path.Dir(pkg) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, pkg) }); i >= 0 {
			return i
		}
	}
	return -1
}

// parsePackages returns the files of each package, without its tests. It reads the files itself, so that
// it covers every system's build.
func parsePackages(t *testing.T, mode parser.Mode) map[string][]*ast.File {
	packages := map[string][]*ast.File{}
	must(t, fs.WalkDir(os.DirFS(".."), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && (entry.Name() == "testdata" || strings.HasPrefix(entry.Name(), ".")) {
			return fs.SkipDir
		}
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, mode)
		packages[path.Dir(name)] = append(packages[path.Dir(name)], file)
		return err
	}))
	return packages
}

func readImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	for pkg, files := range parsePackages(t, parser.ImportsOnly) {
		imports[pkg] = nil
		for _, file := range files {
			for _, spec := range file.Imports {
				imports[pkg] = append(imports[pkg], strings.TrimPrefix(strings.Trim(spec.Path.Value, `"`), module))
			}
		}
	}
	return imports
}

func TestImportsPointOneWay(t *testing.T) {
	t.Parallel()
	imports := readImports(t)
	if !slices.Contains(imports["cmd/shaper"], "internal/config") {
		t.Fatal("the module's own imports were not recognised")
	}
	for pkg := range imports {
		if layerOf(pkg) < 0 {
			t.Errorf("%s is in no layer: add it to layers, above all that it imports", pkg)
			continue
		}
		top, _, _ := strings.Cut(pkg, "/")
		reached := []string{pkg}
		for i := 0; i < len(reached); i++ {
			for _, imported := range imports[reached[i]] {
				if layerOf(imported) > layerOf(pkg) || within(imported, bans[top]...) || within(imported, bans[pkg]...) {
					t.Errorf("%s must not depend on %s, which %s imports", pkg, imported, reached[i])
				} else if !slices.Contains(reached, imported) {
					reached = append(reached, imported)
				}
			}
		}
	}
}
