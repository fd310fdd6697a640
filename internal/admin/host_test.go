package admin_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/shaper/shaper/internal/admin"
)

func TestOnlyKnownHostsAreAnswered(t *testing.T) {
	t.Parallel()
	handler := admin.RequireHost([]string{"Shaper.example.com:443"}, admin.Handler(worker{}, ""))
	for host, want := range map[string]int{
		"127.0.0.1:8480": 200, "[::1]:8480": 200, "LOCALHOST.:9000": 200, "10.1.2.3": 200, "shaper.example.com": 200,
		"other.example": 403, "localhost.other.example:8480": 403, "127.0.0.1.other.example": 403, "x.shaper.example.com": 403,
	} {
		request, answer := httptest.NewRequest(http.MethodGet, "/api/status", nil), httptest.NewRecorder()
		request.Host = host
		handler.ServeHTTP(answer, request)
		if answer.Code != want {
			t.Errorf("%s: got %d, want %d", host, answer.Code, want)
		}
	}
}
