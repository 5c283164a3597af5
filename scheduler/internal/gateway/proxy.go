package gateway

import (
	"context"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

// proxy passes a call on to a server.
func (g *gateway) proxy(_ context.Context, c *openAICall) error {
	return api.Errorf(api.Unavailable, "model %q has no server to pass the request on to", c.model.Name())
}
