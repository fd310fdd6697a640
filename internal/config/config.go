// Package config reads shaper's TOML file into the plain values that a worker runs.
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
	// Worker has no Log: that is the caller's to set.
	Worker shaper.Config
	// Files lists every ${file:…}, certificate and key that was read. A change to one calls for a reload.
	Files []string
	// Secrets is the text that must appear in no log or report.
	Secrets []string
	// Warnings are likely mistakes that do not stop the file from running.
	Warnings []Problem
	// Skipped names each ${…} or file that was missing, where Options.Need let it be.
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
