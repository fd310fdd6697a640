package test

import (
	"go/ast"
	"go/parser"
	"go/types"
	"strings"
	"testing"
)

// mostMethods leaves a little room above the 40 that a type should stay within.
const mostMethods = 45

func TestNoTypeHasTooManyMethods(t *testing.T) {
	t.Parallel()
	methods := map[string]int{}
	for pkg, files := range parsePackages(t, parser.SkipObjectResolution) {
		for _, file := range files {
			for _, decl := range file.Decls {
				if f, ok := decl.(*ast.FuncDecl); ok && f.Recv != nil {
					name, _, _ := strings.Cut(types.ExprString(f.Recv.List[0].Type), "[")
					methods[pkg+"."+strings.TrimPrefix(name, "*")]++
				}
			}
		}
	}
	if methods["shaper.Worker"] == 0 {
		t.Fatal("the module's methods were not recognised")
	}
	for name, n := range methods {
		if n > mostMethods {
			t.Errorf("%s has %d methods, and may have %d: give one of its jobs a type of its own", name, n, mostMethods)
		}
	}
}
