package admin

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// RequireHost answers 403 unless a request's Host is localhost, an IP address, or one of hosts. Ports
// are ignored. Without this check, a web page could point its own site's name at the listener (DNS
// rebinding), and so read keys from the browser of anyone who can reach the listener.
func RequireHost(hosts []string, next http.Handler) http.Handler {
	allowed := []string{"localhost", ""} // An HTTP/1.0 probe may send no Host; a browser always sends one.
	for _, host := range hosts {
		allowed = append(allowed, hostName(host))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name := hostName(r.Host)
		if _, err := netip.ParseAddr(name); err != nil && !slices.Contains(allowed, name) {
			http.Error(w, "this host name is not allowed: add it to hosts in [admin]", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// hostName returns host in lower case, with no port and no final dot.
func hostName(host string) string {
	return strings.ToLower(strings.TrimSuffix((&url.URL{Host: host}).Hostname(), "."))
}
