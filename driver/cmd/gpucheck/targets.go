package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
)

// The targets for speed. To miss one fails no check, since the card still works.
const (
	mostRingPerLaunch    = 0.7
	leastOfBandwidth     = 0.7
	leastLlamaPerPyTorch = 2.0
)

func printTarget(what string, ratio, target float64, met bool) {
	verdict := "MISSED"
	if met {
		verdict = "met"
	}
	fmt.Printf("%s: %.2f; the target of %.2f is %s\n", what, ratio, target, verdict)
}

//go:embed pytorch.py
var pytorchScript string

// pytorchRun is what pytorch.py prints.
type pytorchRun struct {
	Version string
	Seconds float64
	IDs     []int32
}

// pytorch must not run beside a resident kernel, which would take its share of the card.
// Where it cannot run, it says why and returns false.
func (m *machine) pytorch(ctx context.Context, args ...any) (run pytorchRun, ok bool) {
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, m.python, "-", "cuda")
	for _, arg := range args {
		cmd.Args = append(cmd.Args, fmt.Sprint(arg))
	}
	cmd.Stdin, cmd.Stderr = strings.NewReader(pytorchScript), &said
	out, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(out, &run)
	}
	if err != nil {
		words := strings.TrimSpace(said.String())
		fmt.Printf("PyTorch is not measured: %s: %v: %s\n", m.python, err, words[strings.LastIndexByte(words, '\n')+1:])
	}
	return run, err == nil
}
