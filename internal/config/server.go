package config

import (
	"net"
	"strings"

	"github.com/shaper/shaper/shaper"
)

// server checks the single tables, and returns a File with all but its routes.
func (b *builder) server(doc *document) *File {
	n, e := &doc.NATS, &doc.Embedded
	file := &File{
		Path: b.report.path,
		NATS: NATS{
			URL: n.URL.v, Context: n.Context.v,
			Creds: n.Creds.v, NKey: n.NKey.v, User: n.User.v, Password: n.Password.v, Token: n.Token.v,
			TLSCA: n.TLSCA.v, TLSCert: n.TLSCert.v, TLSKey: n.TLSKey.v, TLSFirst: n.TLSFirst.on,
			JSDomain: n.JSDomain.v, InboxPrefix: n.InboxPrefix.v,
		},
		Embedded: Embedded{Listen: e.Listen.v, Token: e.Token.v, DataDir: e.DataDir.v, Sync: e.Sync.d, SyncAlways: e.Sync.v == "always"},
		Admin:    Admin{Listen: doc.Admin.Listen.v},
		Log:      Log{Level: doc.Log.Level.v, Format: doc.Log.Format.v},
		Worker: shaper.Config{
			Namespace:          n.Namespace.v,
			Domain:             n.JSDomain.v,
			Replicas:           int(n.Replicas.n),
			DeadLetterMaxAge:   doc.DeadLetter.MaxAge.d,
			DeadLetterMaxBytes: doc.DeadLetter.MaxBytes.bytes,
			History:            shaper.History{Off: !doc.History.Enabled.on, MaxAge: doc.History.MaxAge.d},
			ShutdownTimeout:    doc.Shutdown.Timeout.d,
		},
	}
	// A size that the user chose may take more of a small store than the default does.
	if doc.History.MaxBytes.written() {
		file.Worker.History.MaxBytes = doc.History.MaxBytes.bytes
	}
	for _, host := range doc.Admin.Hosts.items {
		file.Admin.Hosts = append(file.Admin.Hosts, host.v)
	}
	if doc.embedded() && !b.report.wasMisplaced("url", "context") {
		b.checkEmbedded(doc)
	} else {
		b.checkLogin(n)
		b.report.checkTLS(&n.TLSCA, &n.TLSCert, &n.TLSKey)
		// Variables alone are no mistake: an image sets them whichever server is used.
		if e.written() && e.line > 0 {
			b.report.warn(e, "is not used, since a NATS url or context is given")
		}
	}
	return file
}

func (doc *document) embedded() bool { return !doc.NATS.URL.written() && !doc.NATS.Context.written() }

func (b *builder) checkEmbedded(doc *document) {
	n, e, admin := &doc.NATS, &doc.Embedded, &doc.Admin.Listen
	if e.Listen.usable() && !e.Listen.loopback() && !e.Token.written() && !b.report.wasMisplaced("token") {
		b.report.fail(&e.Listen, "other machines can reach %q, so [embedded] needs a token", e.Listen.v)
	}
	if _, port, _ := net.SplitHostPort(e.Listen.v); e.Listen.usable() && admin.usable() && admin.v == e.Listen.v && port != "0" {
		b.report.fail(later(admin, &e.Listen), "the admin listener and the embedded server cannot both use %q", admin.v)
	}
	if n.Replicas.usable() && n.Replicas.n > 1 {
		b.report.fail(&n.Replicas, "the embedded server keeps one copy: give the url of a cluster, or remove this")
	}
	for _, s := range []field{&n.Creds, &n.NKey, &n.User, &n.Token, &n.TLSCA, &n.TLSCert, &n.TLSFirst} {
		if s.at().state == given && s.at().env == "" {
			b.report.warn(s, "is not used: with no url or context in [nats], the embedded server runs")
		}
	}
}

func (b *builder) checkLogin(n *natsTable) {
	b.report.exclusive("the server takes one way to log in", inFile(&n.Creds), inFile(&n.NKey), inFile(&n.User), inFile(&n.Token))
	if inFile(&n.Password).at().written() && !n.User.written() && !n.Context.written() {
		b.report.lacks(&n.Password, "user", "password: needs a user")
	}
}

// inFile returns s, or an absent key if s comes from a NATS_* variable. Such a variable may be meant
// only for the nats CLI, so it must not clash with the file.
func inFile(s field) field {
	if strings.HasPrefix(s.at().env, "NATS_") {
		return &position{}
	}
	return s
}

// exclusive reports each of the keys that is given after another of them.
func (r *report) exclusive(why string, slots ...field) {
	var first field
	for _, s := range slots {
		switch {
		case s.at().state != given && s.at().state != unknown:
		case first == nil:
			first = s
		default:
			r.fail(later(first, s), "%s and %s cannot both be set: %s", first.at().name, s.at().name, why)
		}
	}
}

// later returns whichever of two clashing keys was written last. The error is reported there.
func later(a, b field) field {
	if !b.at().written() || a.at().written() && a.at().line > b.at().line {
		return a
	}
	return b
}
