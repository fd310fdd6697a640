package config

import (
	"crypto/tls"
	"crypto/x509"
)

// checkTLS checks the keys tls_ca, tls_cert and tls_key of one table.
func (r *report) checkTLS(ca, cert, key *namedFile) {
	if ca.usable() && !x509.NewCertPool().AppendCertsFromPEM(ca.data) {
		r.fail(ca, "%q holds no certificate in PEM form", ca.v)
	}
	switch {
	case cert.state == bad || key.state == bad:
	case cert.written() && !key.written():
		r.lacks(cert, "tls_key", "tls_cert: needs tls_key as well")
	case key.written() && !cert.written():
		r.lacks(key, "tls_cert", "tls_key: needs tls_cert as well")
	case cert.usable() && key.usable():
		if _, err := tls.X509KeyPair(cert.data, key.data); err != nil {
			r.fail(cert, "it and tls_key are not a certificate and its key in PEM form (%v)", err)
		}
	}
}
