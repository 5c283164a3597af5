package worker

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/sandbox"
	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

// open returns an engine that is loaded and warm.
func (w *worker) open(ctx context.Context) (engine.Engine, replica.Description, error) {
	description := w.spec.Description
	block, err := w.spec.Config.Engine()
	if err == nil {
		err = checkFiles(block.Files(), w.spec.Folders)
	}
	if err != nil {
		return nil, description, engine.Permanent(err)
	}
	w.awaitMemory(ctx)
	e, err := block.Open(ctx, engine.Host{
		Cores:    w.spec.Cores,
		MaxRows:  description.Batching.MaxRows,
		GPUs:     w.spec.GPUs,
		CacheDir: w.spec.CacheDir,
		Tools:    w.spec.Tools,
		Log:      w.log,
	})
	if err != nil {
		return nil, description, err
	}
	description.Loaded = e.Describe()
	return e, description, warmUp(e, description, w.spec.Config.WarmupBatches)
}

// checkFiles makes paths absolute, and refuses those that leave the folders.
// It runs in the sandbox as the task's user, so a link that is swapped after the
// check gains nothing. It runs at each start, since a hook may fetch the files.
func checkFiles(files map[string]*string, folders sandbox.Folders) error {
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(files)) {
		path := sandbox.Absolute(dir, *files[key])
		if err := folders.Check(path); err != nil {
			return fmt.Errorf("%s: %q is refused: %w", key, *files[key], err)
		}
		// Reading a pipe or a device might never end. The engine reports a missing file.
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
			return fmt.Errorf("%s: %s is not a regular file", key, path)
		}
		*files[key] = path
	}
	return nil
}

// warmUp runs full batches of zeros, a round of one for each lane at a time.
// They are not metered: serving them must not refill the budget of restarts.
func warmUp(e engine.Engine, d replica.Description, rounds int) error {
	if rounds == 0 {
		return nil
	}
	inputs, err := zeros(d)
	for round := 0; round < rounds && err == nil; round++ {
		var lanes errgroup.Group
		for range d.Lanes {
			lanes.Go(func() error {
				_, _, err := e.Run(inputs)
				return err
			})
		}
		err = lanes.Wait()
	}
	if err == nil {
		return nil
	}
	err = fmt.Errorf("warmup_batches: a batch of zeros failed: %w", err)
	if e.Broken().Err() != nil {
		return err
	}
	return engine.Permanent(err)
}

func zeros(d replica.Description) ([]tensor.Tensor, error) {
	var inputs []tensor.Tensor
	for _, spec := range d.Inputs {
		shape := slices.Clone(d.WholeShape(spec, d.Batching.MaxRows))
		for i := range shape {
			if shape[i] == tensor.Varies {
				shape[i] = 1
			}
		}
		elements, err := shape.Elements()
		if err != nil {
			return nil, err
		}
		size := spec.Datatype.Size()
		if spec.Datatype == tensor.Bytes {
			size = 4 // the length of an empty string
		}
		inputs = append(inputs, tensor.Tensor{Name: spec.Name, Datatype: spec.Datatype, Shape: shape, Data: make([]byte, elements*size)})
	}
	return inputs, nil
}
