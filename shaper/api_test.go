package shaper_test

import (
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/shaper/shaper/shaper"
)

func TestTheCommentOnMessageListsItsFields(t *testing.T) {
	t.Parallel()
	source := must(os.ReadFile("route.go"))
	for field := range reflect.TypeFor[shaper.Message]().Fields() {
		if field.IsExported() && !regexp.MustCompile(`(?m)^//\t`+field.Name+` `).Match(source) {
			t.Errorf("%s is not listed", field.Name)
		}
	}
}

func TestNoExportedNameHasAnInternalType(t *testing.T) {
	t.Parallel()
	seen := map[reflect.Type]bool{}
	var visit func(typ reflect.Type, path string)
	visit = func(typ reflect.Type, path string) {
		const module = "github.com/shaper/shaper/"
		if seen[typ] || typ.PkgPath() != "" && !strings.HasPrefix(typ.PkgPath(), module) {
			return
		}
		seen[typ] = true
		if strings.HasPrefix(typ.PkgPath(), module+"internal/") {
			t.Errorf("%s has the type %s", path, typ)
			return
		}
		for method := range typ.Methods() {
			visit(method.Type, path+"."+method.Name)
		}
		switch typ.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map, reflect.Chan:
			visit(typ.Elem(), path)
		case reflect.Func:
			for in := range typ.Ins() {
				visit(in, path)
			}
			for out := range typ.Outs() {
				visit(out, path)
			}
		case reflect.Struct:
			for _, field := range reflect.VisibleFields(typ) {
				if field.IsExported() {
					visit(field.Type, path+"."+field.Name)
				}
			}
		default:
		}
	}
	for name, root := range map[string]any{"NewWorker": shaper.NewWorker, "Simulate": shaper.Simulate, "SinkFunc": shaper.SinkFunc(nil)} {
		visit(reflect.TypeOf(root), name)
	}
}
