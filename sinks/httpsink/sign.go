package httpsink

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	webhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/shaper/shaper/internal/template"
)

// Sign signs each call just before it leaves, over its final body.
type Sign struct {
	// Scheme defaults to StandardWebhooks.
	Scheme Scheme
	// Secret may have {lookup.…}. For StandardWebhooks it is base64, with or without whsec_ before it,
	// and several with spaces between them give a signature each. For HMACSHA256 it is the key as it stands.
	Secret string

	// The rest is only for HMACSHA256. Header defaults to X-Signature, and has Prefix before the
	// signature. Encoding is "hex", the default, or "base64".
	Header, Prefix, Encoding string
}

// Scheme is a way to sign a call.
type Scheme string

// The schemes.
const (
	// StandardWebhooks follows standardwebhooks.com, with the idempotency key as webhook-id.
	StandardWebhooks Scheme = "standard_webhooks"
	// HMACSHA256 signs the body alone.
	HMACSHA256 Scheme = "hmac_sha256"
)

func (s *Sign) validate() error {
	switch {
	case s == nil:
	case s.Secret == "":
		return errors.New("sign: it needs a secret")
	case s.Scheme == "" || s.Scheme == StandardWebhooks:
		if s.Header+s.Prefix+s.Encoding != "" {
			return fmt.Errorf("sign: header, prefix and encoding are only for the scheme %s", HMACSHA256)
		}
	case s.Scheme != HMACSHA256:
		return fmt.Errorf("sign: the scheme must be %s or %s", StandardWebhooks, HMACSHA256)
	case s.Encoding != "" && s.Encoding != "hex" && s.Encoding != "base64":
		return errors.New("sign: the encoding must be hex or base64")
	case !template.ValidHeaderValue(s.Prefix):
		return errors.New("sign: the prefix would break a header line")
	}
	return nil
}

// headerNames returns the headers that signing sets.
func (s *Sign) headerNames() []string {
	switch {
	case s == nil:
		return nil
	case s.Scheme == HMACSHA256:
		return []string{cmp.Or(s.Header, "X-Signature")}
	}
	return []string{webhooks.HeaderWebhookID, webhooks.HeaderWebhookTimestamp, webhooks.HeaderWebhookSignature}
}

// signer adds a signature to the headers of a call with the given idempotency key and body.
type signer func(header http.Header, id string, body []byte)

// maxSecrets bounds the signatures of one call.
const maxSecrets = 8

// withSecret returns the signer for a secret that has been rendered. Its errors quote nothing.
func (s *Sign) withSecret(secret string) (signer, error) {
	if strings.TrimSpace(secret) == "" {
		return nil, errors.New("sign: the secret is empty")
	}
	if s.Scheme == HMACSHA256 {
		return s.hmacSigner([]byte(secret)), nil
	}
	var keys []*webhooks.Webhook
	for one := range strings.FieldsSeq(secret) {
		key, err := webhooks.NewWebhook(one)
		if err != nil {
			return nil, errors.New(`sign: the secret is not base64, with or without whsec_ before it, as "openssl rand -base64 32" prints`)
		}
		keys = append(keys, key)
	}
	if len(keys) > maxSecrets {
		return nil, fmt.Errorf("sign: there can be at most %d secrets", maxSecrets)
	}
	return func(header http.Header, id string, body []byte) {
		now := time.Now()
		var signatures [maxSecrets]string
		for i, key := range keys {
			signatures[i], _ = key.Sign(id, now, body) // It has no way to fail.
		}
		values := []string{id, strconv.FormatInt(now.Unix(), 10), strings.Join(signatures[:len(keys)], " ")}
		header[webhooks.HeaderWebhookID] = values[0:1:1]
		header[webhooks.HeaderWebhookTimestamp] = values[1:2:2]
		header[webhooks.HeaderWebhookSignature] = values[2:3:3]
	}, nil
}

func (s *Sign) hmacSigner(key []byte) signer {
	name, encode := s.headerNames()[0], hex.EncodeToString
	if s.Encoding == "base64" {
		encode = base64.StdEncoding.EncodeToString
	}
	return func(header http.Header, _ string, body []byte) {
		mac := hmac.New(sha256.New, key)
		mac.Write(body)
		header[name] = []string{s.Prefix + encode(mac.Sum(nil))}
	}
}
