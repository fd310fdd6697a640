package httpsink

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"unicode"
)

// maxQuoted is how many bytes of an answer go into a Detail.
const maxQuoted = 400

// summary returns a status and the start of its body, as one line of plain text.
func summary(status int, body []byte) string {
	text := strings.TrimSpace("HTTP " + strconv.Itoa(status) + " " + http.StatusText(status))
	words := strings.FieldsFunc(strings.ToValidUTF8(string(body[:min(len(body), maxQuoted)]), " "), func(r rune) bool {
		return r == ' ' || !unicode.IsPrint(r)
	})
	if len(words) > 0 {
		text += ": " + strings.Join(words, " ")
	}
	if len(body) > maxQuoted {
		text += "…"
	}
	return text
}

// describe puts a network error in words. The error's own text is never used whole: it quotes the
// URL, host or address, any of which may be a secret.
func describe(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "proxyconnect" {
		return "at the proxy, " + describe(op.Err)
	}
	if refusal, ok := errors.AsType[proxyError](err); ok {
		return refusal.Error()
	}
	if alert := tlsAlert(err); alert != nil {
		return "the server refused the TLS handshake (" + alert.Error() + ")"
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() || errors.Is(err, context.DeadlineExceeded) {
		return "it timed out"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	for _, own := range []error{errNotPublic, errHungUp, errRefusedAfterTLS, errCorrupt} {
		if errors.Is(err, own) {
			return own.Error()
		}
	}
	switch {
	case is[*net.DNSError](err):
		return "the host name could not be resolved"
	case is[x509.UnknownAuthorityError](err):
		return "the server's certificate is signed by an unknown authority: set tls_ca"
	case is[x509.HostnameError](err):
		return "the server's certificate is for another host"
	case is[*tls.CertificateVerificationError](err):
		return "the server's certificate has expired or is not valid"
	case is[tls.RecordHeaderError](err):
		return "the server does not speak TLS"
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return "the server hung up"
	}
	return "the server or a proxy ended it, or did not answer in HTTP"
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// tlsAlert returns the alert with which the other side ended a TLS connection, if it did.
func tlsAlert(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return op.Err
	}
	return nil
}
