package onnx

import (
	"context"
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

type onnxEngine struct {
	session *session
	loaded  replica.Loaded
	broken  context.Context
	fail    context.CancelCauseFunc
}

func newEngine(s *session, loaded replica.Loaded) *onnxEngine {
	broken, fail := context.WithCancelCause(context.Background())
	return &onnxEngine{session: s, loaded: loaded, broken: broken, fail: fail}
}

func (e *onnxEngine) Describe() replica.Loaded { return e.loaded }

func (e *onnxEngine) Run(inputs []tensor.Tensor) ([]tensor.Tensor, time.Duration, error) {
	outputs, busy, err := e.session.run(inputs)
	if err != nil && e.loaded.Device != nil && isFault(err) {
		e.fail(err)
	}
	return outputs, busy, err
}

func (e *onnxEngine) Broken() context.Context { return e.broken }

func (e *onnxEngine) Close() error {
	e.session.close()
	return nil
}
