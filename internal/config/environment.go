package config

import (
	"bytes"
	"os"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
	"github.com/spf13/viper"
)

// nodeCodec is viper's decoder for the file. viper changes the case of keys, splits them at dots
// and knows no lines, so it is handed nodes, which it does not look into.
type nodeCodec struct {
	root   *node
	faults []*syntaxError
}

func (c *nodeCodec) Decoder(string) (viper.Decoder, error) { return c, nil }

func (c *nodeCodec) Decode(data []byte, into map[string]any) error {
	c.root, c.faults = parseLeniently(data)
	if c.root == nil {
		return c.faults[0]
	}
	for _, table := range singleTables() {
		entries := map[string]any{}
		if written := c.root.byName[table.name]; written != nil {
			for _, k := range table.keys {
				if entry := written.byName[k.name]; entry != nil {
					entries[k.name] = entry
				}
			}
		}
		into[table.name] = entries
	}
	return nil
}

// singleTables lists the tables that a file has once, such as [nats]. Variables can set their keys.
func singleTables() (tables []keySpec) {
	for _, k := range rootKey().keys {
		if !k.isList() {
			tables = append(tables, k)
		}
	}
	return tables
}

// variable returns the name of the environment variable that overrides k: SHAPER_ADMIN_LISTEN for admin.listen.
func (k keySpec) variable() string {
	return "SHAPER_" + strings.ToUpper(strings.ReplaceAll(k.path, ".", "_"))
}

// parseWithVariables parses the file and applies the environment. A SHAPER_* variable overrides the
// file, and a NATS_* variable fills a key that the file leaves out. Its results are those of parseLeniently.
func parseWithVariables(data []byte) (*node, []*syntaxError) {
	var codec nodeCodec
	v := viper.NewWithOptions(viper.WithDecoderRegistry(&codec))
	v.SetConfigType("toml")
	if err := v.ReadConfig(bytes.NewReader(data)); err != nil {
		return nil, codec.faults
	}
	for _, table := range singleTables() {
		for _, k := range table.keys {
			v.MustBindEnv(k.path, k.variable())
			if text := os.Getenv(k.env); text != "" {
				v.SetDefault(k.path, fromVariable(k, k.env, text))
			}
			switch winner := v.Get(k.path).(type) {
			case string:
				putIn(codec.root, table.name, fromVariable(k, k.variable(), winner))
			case *node:
				putIn(codec.root, table.name, winner)
			}
		}
	}
	return codec.root, codec.faults
}

func fromVariable(k keySpec, variable, text string) *node {
	return &node{kind: unstable.String, name: k.name, env: variable, text: text, verbatim: true}
}

func putIn(root *node, name string, entry *node) {
	table := root.byName[name]
	if table == nil {
		table = root.put(newTable(name, 0))
	}
	if table.kind == unstable.Table {
		table.put(entry)
	}
}
