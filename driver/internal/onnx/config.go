// Package onnx is the engine that runs a model on ONNX Runtime. The library is
// loaded by [Config.Open], and so only in the worker of a task that asks for it.
package onnx

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
)

// Config is a task's onnx block.
type Config struct {
	Model string `json:"model" config:"model,required"`
	// Unbatched is for a model whose first dimension varies but does not count
	// rows, such as one that has time first. Its shapes cannot show that.
	Unbatched bool `json:"unbatched,omitempty" config:"unbatched"`
}

// Validate implements [engine.Config].
func (c *Config) Validate() error {
	if strings.TrimSpace(c.Model) == "" {
		return errors.New("onnx.model: is empty, want the path of a .onnx file")
	}
	return nil
}

// Files implements [engine.Config]. Weight files are not among them: the model
// names those, and ONNX Runtime refuses any that is outside the model's folder.
func (c *Config) Files() map[string]*string {
	return map[string]*string{"onnx.model": &c.Model}
}

// Open implements [engine.Config].
func (c *Config) Open(_ context.Context, host engine.Host) (engine.Engine, error) {
	e, err := c.open(host)
	switch {
	case err == nil:
		return e, nil
	case isCardError(err):
		return nil, err // It may pass, as when a neighbour frees memory.
	default:
		return nil, engine.Permanent(err)
	}
}

func (c *Config) open(host engine.Host) (*onnxEngine, error) {
	if err := loadLibrary(host.Tools.ONNXRuntime); err != nil {
		return nil, err
	}
	options, err := sessionOptions(host)
	if err != nil {
		return nil, err
	}
	defer destroy(options)
	s, err := openSession(c.Model, options)
	if err != nil {
		return nil, fmt.Errorf("onnx.model: %w", err)
	}
	loaded, err := describe(s, c.Unbatched, host)
	if err != nil {
		s.close()
		return nil, fmt.Errorf("onnx.model: %w", err)
	}
	return newEngine(s, loaded), nil
}
