package onnx

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/nomad-caravan/caravan/driver/internal/onnx/onnxpb"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

// session is a loaded model. Its specs hold whole shapes, as the model declares them.
type session struct {
	inputs, outputs []tensor.Spec
	// fetches is how many values a run gives back.
	fetches int

	// lane lets one batch have all the threads, while the next is made ready.
	lane sync.Mutex
	ort  *ort.DynamicAdvancedSession
}

func openSession(path string, options *ort.SessionOptions) (*session, error) {
	// The binding can list a model's tensors only by loading it once more.
	inputs, outputs, err := ort.GetInputOutputInfoWithOptions(path, options)
	if err != nil {
		return nil, errors.Unwrap(err) // Its own words about a temporary session would only puzzle.
	}
	s := &session{}
	if s.inputs, err = specsOf("input", inputs); err != nil {
		return nil, err
	}
	if s.outputs, err = specsOf("output", outputs); err != nil {
		return nil, err
	}
	var feeds, fetches []string
	var detours []byte
	for _, spec := range s.inputs {
		if len(spec.Shape) == 0 && scalarMakers[spec.Datatype] == nil {
			return nil, fmt.Errorf("input %q is a %v scalar: export it with the shape [1]", spec.Name, spec.Datatype)
		}
		feeds = append(feeds, spec.Name)
	}
	for _, spec := range s.outputs {
		names, nodes := planOutput(spec)
		fetches, detours = append(fetches, names...), append(detours, nodes...)
	}
	s.fetches = len(fetches)
	if s.ort, err = load(path, detours, feeds, fetches, options); err != nil {
		return nil, err
	}
	return s, nil
}

// load loads the model at path with more nodes appended to it.
func load(path string, nodes []byte, feeds, fetches []string, options *ort.SessionOptions) (*ort.DynamicAdvancedSession, error) {
	if len(nodes) == 0 {
		return ort.NewDynamicAdvancedSession(path, feeds, fetches, options)
	}
	model, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := options.AddSessionConfigEntry("session.model_external_initializers_file_folder_path", filepath.Dir(path)); err != nil {
		return nil, err
	}
	return ort.NewDynamicAdvancedSessionWithONNXData(append(model, nodes...), feeds, fetches, options)
}

func specsOf(role string, infos []ort.InputOutputInfo) ([]tensor.Spec, error) {
	if len(infos) == 0 {
		return nil, fmt.Errorf("the model has no %s", role)
	}
	specs := make([]tensor.Spec, len(infos))
	for i, info := range infos {
		if info.OrtValueType != ort.ONNXTypeTensor {
			return nil, fmt.Errorf("%s %q is an %v, and only tensors can be served (for scikit-learn, export with zipmap off)", role, info.Name, info.OrtValueType)
		}
		specs[i] = tensor.Spec{Name: info.Name, Shape: tensor.Shape(info.Dimensions)}
		for datatype, number := range onnxpb.ElementTypes {
			if number == int64(info.DataType) {
				specs[i].Datatype = datatype
			}
		}
		if !specs[i].Datatype.Valid() {
			return nil, fmt.Errorf("%s %q holds %v, for which KServe v2 has no datatype", role, info.Name, info.DataType)
		}
	}
	return specs, nil
}

func (s *session) run(inputs []tensor.Tensor) (outputs []tensor.Tensor, busy time.Duration, err error) {
	feeds, fetched := make([]ort.Value, len(inputs)), make([]ort.Value, s.fetches)
	defer destroyAll(feeds)
	defer destroyAll(fetched)
	for i, input := range inputs {
		if feeds[i], err = toValue(input); err != nil {
			return nil, 0, fmt.Errorf("input %q: %w", input.Name, err)
		}
	}

	s.lane.Lock()
	start := time.Now()
	err = s.ort.Run(feeds, fetched)
	busy = time.Since(start)
	s.lane.Unlock()
	if err != nil {
		return nil, busy, err
	}

	outputs = make([]tensor.Tensor, len(s.outputs))
	for i, spec := range s.outputs {
		if outputs[i], fetched, err = takeOutput(spec, fetched); err != nil {
			return nil, busy, fmt.Errorf("output %q: %w", spec.Name, err)
		}
	}
	return outputs, busy, nil
}

func (s *session) close() { destroy(s.ort) }
