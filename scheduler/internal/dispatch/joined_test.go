package dispatch

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/nomad-caravan/caravan/scheduler/internal/access"
)

type authorizationSeen struct{ value string }

func (a *authorizationSeen) RoundTrip(r *http.Request) (*http.Response, error) {
	a.value = r.Header.Get("Authorization")
	return &http.Response{Body: http.NoBody}, nil
}

func TestAServerThatNomadDoesNotKnowGetsAKeyOnlyByLeave(t *testing.T) {
	for outsideNomad, want := range map[bool]string{false: "", true: "Bearer k"} {
		name := access.ModelName{Namespace: "default", Name: "m"}
		var keys atomic.Pointer[access.ServerKeys]
		keys.Store(&access.ServerKeys{name: {Secret: "k", OutsideNomad: outsideNomad}})
		seen, req := new(authorizationSeen), &http.Request{Header: http.Header{}}
		resp, _ := keyedTransport{base: seen, keys: &keys, model: name}.RoundTrip(req)
		resp.Body.Close()
		// A retry sends the same header to another replica.
		if seen.value != want || len(req.Header) > 0 {
			t.Errorf("with outside_nomad = %t, it sent %q and left %v", outsideNomad, seen.value, req.Header)
		}
	}
}
