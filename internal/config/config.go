// Package config reads shaper's TOML file into the plain values that a worker runs.
//
// It guarantees that a file which loads is one that a worker accepts, as far as that can be known
// without a server. Each mistake gives one error with its line, and no error or warning quotes a secret.
//
// Start at Parse, which has three steps. parse.go turns the text into nodes that know their lines.
// decode.go fills the tables of tables.go from those nodes, as the struct tags there direct. Then
// server.go, route.go, limit.go and sink.go check keys against each other and build the result. To add
// a key, add a field in tables.go and use it in the last step; the JSON Schema follows from the tags.
package config

import (
	"time"

	"github.com/shaper/shaper/shaper"
)

// File is a valid file, with its defaults filled in and every path made absolute.
type File struct {
	// Path is as it was given to Load.
	Path     string
	NATS     NATS
	Embedded Embedded
	Admin    Admin
	Log      Log
	// Worker has its Log unset, for the caller to fill in.
	Worker shaper.Config
	// Files lists every ${file:…}, certificate and key that was read. A change to one calls for a reload.
	Files []string
	// Secrets is the text that must appear in no log or report.
	Secrets []string
	// Warnings are likely mistakes that do not stop the file from running.
	Warnings []Problem
	// Skipped names each ${…} or file that was missing, and that Options.Need did not require.
	Skipped []string
	// Summaries says what each route does, in words that hold no secret.
	Summaries []Summary
}

// UsesEmbedded reports whether the file runs on the embedded server: it names no other.
func (f *File) UsesEmbedded() bool { return f.NATS.URL == "" && f.NATS.Context == "" }

// NATS says how to reach a server. Creds, NKey and the TLS fields are paths.
type NATS struct {
	// URL may list several servers, with commas between them.
	URL         string
	Context     string
	Creds       string
	NKey        string
	User        string
	Password    string
	Token       string
	TLSCA       string
	TLSCert     string
	TLSKey      string
	TLSFirst    bool
	JSDomain    string
	InboxPrefix string
}

// Embedded describes the server that runs inside the worker.
type Embedded struct {
	Listen  string
	Token   string
	DataDir string
	// Sync is the time between writes to disk. SyncAlways writes before each ack instead.
	Sync       time.Duration
	SyncAlways bool
}

// Admin describes the read-only HTTP listener.
type Admin struct {
	Listen string
	// Hosts lists the names, besides localhost and IP addresses, that requests may be addressed to.
	Hosts []string
}

// Log describes what is written to stderr.
type Log struct {
	// Level is debug, info, warn or error.
	Level string
	// Format is console or json. Empty means console on a terminal, and otherwise json.
	Format string
}
