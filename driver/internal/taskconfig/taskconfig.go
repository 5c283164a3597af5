// Package taskconfig is the config block of a task whose driver is "kernel".
package taskconfig

import (
	"fmt"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/kernel"
	"github.com/nomad-caravan/caravan/driver/internal/lifecycle"
	"github.com/nomad-caravan/caravan/driver/internal/onnx"
	"github.com/nomad-caravan/caravan/internal/replica"
)

// Config is what a jobspec says.
type Config struct {
	// Port is the label of the port to serve on.
	Port string `config:"port"`
	// WarmupBatches is how many full batches each lane runs before the replica is ready.
	WarmupBatches int              `config:"warmup_batches"`
	Batching      replica.Batching `config:"batching"`
	lifecycle.Config

	Kernel *kernel.Config `config:"kernel"`
	ONNX   *onnx.Config   `config:"onnx"`
}

// Engine returns the one engine block.
func (c Config) Engine() (engine.Config, error) {
	var blocks []engine.Config
	if c.Kernel != nil {
		blocks = append(blocks, c.Kernel)
	}
	if c.ONNX != nil {
		blocks = append(blocks, c.ONNX)
	}
	if len(blocks) != 1 {
		return nil, fmt.Errorf("config: got %d engine blocks, want one: kernel or onnx", len(blocks))
	}
	return blocks[0], nil
}

// Validate names the first key that holds a value it does not accept.
func (c Config) Validate() error {
	if c.WarmupBatches < 0 {
		return fmt.Errorf("warmup_batches: got %d, want 0 or more", c.WarmupBatches)
	}
	block, err := c.Engine()
	if err != nil {
		return err
	}
	for _, part := range []interface{ Validate() error }{block, c.Batching, c.Config} {
		if err := part.Validate(); err != nil {
			return err
		}
	}
	return nil
}
