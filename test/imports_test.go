package test

import (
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

// layers lists packages from the bottom up, each with those in folders below it. None may import
// from a layer above its own, whether directly or through a package that is not listed.
var layers = [][]string{
	{"algorithms", "message", "stats", "internal/stored", "internal/table"},
	{"internal/template", "internal/natsmsg", "internal/timer", "internal/logqueue", "internal/rules"},
	{"internal/budget", "internal/receiver"},
	{"internal/checkpoint", "internal/lookup"},
	{"internal/schedule"},
	{"internal/store", "internal/handover", "internal/relay"},
	{"internal/inquiry"},
	{"shaper"},
	{"sources", "sinks"},
	{"internal/support"},
	{"internal/config"},
	{"internal/connect", "internal/embedded", "internal/admin"},
	{"internal/daemon"},
	{"cmd"},
}

// bans lists what a package must not import, although its layer would allow it.
var bans = map[string][]string{
	"algorithms":        {"github.com/nats-io"},
	"internal/schedule": {"github.com/nats-io"},
	"sources":           {"sinks"},
	"sinks":             {"sources"},
}

func within(pkg string, trees ...string) bool {
	return slices.ContainsFunc(trees, func(tree string) bool { return pkg == tree || strings.HasPrefix(pkg, tree+"/") })
}

// layerOf returns -1 for a package that is not listed.
func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(layer []string) bool { return within(pkg, layer...) })
}

// readImports reads the files itself, so that it covers every system's build.
func readImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	must(t, fs.WalkDir(os.DirFS(".."), ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			imports[path.Dir(name)] = append(imports[path.Dir(name)], strings.TrimPrefix(strings.Trim(spec.Path.Value, `"`), module))
		}
		return nil
	}))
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
