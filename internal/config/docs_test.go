package config

import (
	flags "flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/santhosh-tekuri/jsonschema/v6"
)

var update = flags.Bool("update", false, "rewrite docs/shaper.schema.json")

const schemaPath = "../../docs/shaper.schema.json"

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

func TestSchemaIsCurrent(t *testing.T) {
	want, err := Schema()
	if err != nil {
		t.Fatal(err)
	}
	if *update {
		write(t, schemaPath, string(want))
	}
	if read(t, schemaPath) != string(want) {
		t.Error("the schema is out of date: run go test ./internal/config -run SchemaIsCurrent -update")
	}
}

// validator returns a function that holds a TOML text against the schema.
func validator(t *testing.T) func(text string) error {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(schemaPath)
	if err != nil {
		t.Fatal(err)
	}
	return func(text string) error {
		var value map[string]any
		if err := toml.Unmarshal([]byte(text), &value); err != nil {
			t.Fatal(err)
		}
		return schema.Validate(value)
	}
}

func TestSchemaRefusesMistakes(t *testing.T) {
	t.Parallel()
	validate := validator(t)
	if err := validate(edit(t, "token_bucket", "Token-Bucket", "= 5", "= '${BURST}'")); err != nil {
		t.Error(err)
	}
	for _, c := range [][2]string{
		{"timeout", "timout"}, {"burst = 5", ""}, {"= 5", "= 0"}, {"= 5", "= 2.5"}, {`"5s"`, "5"}, {name, ""}, {top, "[route]"},
		{"token_bucket", "sliding_window"}, {"token_bucket", "token"}, {`"http"`, `"nats"`}, {subjects, "max_bytes = 1"},
	} {
		if validate(edit(t, c[0], c[1])) == nil {
			t.Errorf("the schema accepts %q for %q", c[1], c[0])
		}
	}
}

var tomlBlock = regexp.MustCompile("(?ms)^ *```toml\n(.*?)^ *```")

// complete makes a whole file of a fragment from the docs. A block with a line [[route]] is a whole
// file already. Any other is put into a route, which gets a source and a sink unless the block has
// its own. Keys before any header belong to the sink, and a sink with no type is an http one.
func complete(block string) string {
	has := func(line string) bool { return regexp.MustCompile(`(?m)^\s*` + line).MatchString(block) }
	if has(`\[\[route\]\]`) {
		return block
	}
	if regexp.MustCompile(`^(\s*#.*\n)*\s*\w`).MatchString(block) {
		block = "[route.sink]\n" + block
	}
	if !has(`\[route\.source\]`) {
		block += "\n[route.source]\nsubjects = ['example.>']\n"
	}
	if !has(`\[route\.sink\]`) {
		block += "\n[route.sink]\n"
	}
	_, sink, _ := strings.Cut(block, "[route.sink]")
	sink, _, _ = strings.Cut(sink, "\n[")
	if !strings.Contains(sink, "\ntype ") {
		block = strings.Replace(block, "[route.sink]", "[route.sink]\ntype = 'http'\n"+when(!strings.Contains(sink, "\nurl "), "url = 'https://example.com'\n"), 1)
	}
	return "[[route]]\nname = 'example'\n" + block
}

func TestExamples(t *testing.T) {
	t.Parallel()
	example := read(t, "../../config.example.toml")
	examples := map[string]string{
		"config.example.toml":              example,
		"config.example.toml, uncommented": regexp.MustCompile(`(?m)^# (\[|\w+ = )`).ReplaceAllString(example, "$1"),
	}
	for _, pattern := range []string{"../../README.md", "../../docs/*.md", "../../docs/how-to/*.md", "recipes/*.toml", "testdata/*.toml"} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			text := read(t, path)
			if filepath.Ext(path) == ".toml" {
				examples[path] = text
			}
			for _, at := range tomlBlock.FindAllStringSubmatchIndex(text, -1) {
				examples[fmt.Sprintf("%s:%d", path, 1+strings.Count(text[:at[0]], "\n"))] = complete(text[at[2]:at[3]])
			}
		}
	}
	validate := validator(t)
	for where, text := range examples {
		if _, err := Parse("example", []byte(text), Options{Need: NeedNothing}); err != nil {
			t.Errorf("%s:\n%v\nin:\n%s", where, err, text)
		} else if err := validate(text); err != nil {
			t.Errorf("%s: %v", where, err)
		}
	}
	for _, text := range []string{example, read(t, "recipes/starter.toml")} {
		file := load(t, text, NeedAll)
		equal(t, "it runs as it is", file.UsesEmbedded() && file.Warnings == nil, true)
	}
}

func TestReferenceHasEveryKey(t *testing.T) {
	t.Parallel()
	reference := read(t, "../../docs/configuration.md")
	for _, table := range tableKeys() {
		for _, k := range table.keys {
			if !strings.Contains(reference, "`"+k.name+"`") && !strings.Contains(reference, "`"+k.header()+"`") {
				t.Errorf("docs/configuration.md lacks %s", k.path)
			}
			for _, word := range append([]string{k.fallback, k.env}, k.words...) {
				if word != "" && !strings.Contains(reference, "`"+word+"`") {
					t.Errorf("docs/configuration.md lacks %s, of %s", word, k.path)
				}
			}
		}
	}
}
