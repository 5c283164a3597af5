package cli

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

func TestCompletionOffersNoIDThatAShellWouldRun(t *testing.T) {
	scheduler := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode([]api.Request{{ID: "order-7"}, {ID: "$(id)"}, {ID: "a b"}, {ID: "--help"}})
	}))
	defer scheduler.Close()
	t.Setenv("CARAVAN_ADDR", scheduler.URL)
	if got, _ := offer(t.Context(), "ID"); !slices.Equal(got, []string{"order-7"}) {
		t.Errorf("got %q", got)
	}
}
