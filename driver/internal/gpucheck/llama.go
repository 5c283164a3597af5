package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nomad-caravan/caravan/driver/internal/kernel"
	"github.com/nomad-caravan/caravan/internal/refllama"
	"github.com/nomad-caravan/caravan/internal/replica"
)

func (m *machine) llama(ctx context.Context) error {
	shape := refllama.Large
	if m.tinyLlama {
		shape = refllama.Tiny
	}
	model := refllama.New(shape, 1)
	checkpoint, tokenizer, err := model.Write(m.host.CacheDir)
	if err != nil {
		return err
	}
	defer os.Remove(checkpoint)
	config, err := m.example("llama", "weights="+checkpoint, "tokenizer="+tokenizer)
	if err != nil {
		return err
	}
	g, err := config.OpenGenerator(ctx, m.host)
	if err != nil {
		return err
	}
	prompt, tokens := model.Encode("the"), min(m.batches/10_000+2, model.Context/2)
	alone, err := m.generate(g, model, prompt, tokens)
	if err == nil {
		err = g.Close()
	}
	if err != nil {
		return err
	}

	args := []any{"llama", checkpoint, tokens}
	for _, token := range prompt {
		args = append(args, token)
	}
	peer, ok := m.pytorch(ctx, args...)
	if !ok {
		return nil
	}
	if err := model.CheckGreedy(prompt, peer.IDs); err != nil {
		return fmt.Errorf("in PyTorch: %w", err)
	}
	ratio := peer.Seconds / alone.Seconds()
	fmt.Printf("PyTorch %s, 1 at once: %.0f tokens/s\n", peer.Version, float64(tokens)/peer.Seconds)
	printTarget("kernel / PyTorch", ratio, leastLlamaPerPyTorch, ratio >= leastLlamaPerPyTorch)
	return nil
}

// generate returns the time that one sequence takes alone.
func (m *machine) generate(g *kernel.Generator, model *refllama.Model, prompt []int32, tokens int) (alone time.Duration, _ error) {
	sampled := &kernel.Sequence{Prompt: prompt, Sampling: replica.Sampling{Temperature: 0.8, TopP: 0.9, Seed: 1}, Want: tokens}
	if err := g.Rehearse(0, m.host.MaxRows, sampled); err != nil {
		return 0, err
	}
	var first []int32
	for _, count := range []int{1, 16} {
		sequences, start := make([]*kernel.Sequence, count), time.Now()
		for i := range sequences {
			sequences[i] = &kernel.Sequence{Prompt: prompt, Sampling: kernel.Greedy, Want: tokens}
		}
		if err := g.Rehearse(0, m.host.MaxRows, sequences...); err != nil {
			return 0, err
		}
		took := time.Since(start)
		fmt.Printf("%s of weights, %d at once: %.0f tokens/s\n",
			humanize.Bytes(uint64(g.Describe().Resident[0].Bytes)), count, float64(count*tokens)/took.Seconds())
		if first == nil {
			first, alone = sequences[0].Generated, took
		}
		if i := slices.IndexFunc(sequences, func(s *kernel.Sequence) bool { return !slices.Equal(s.Generated, first) }); i >= 0 {
			return 0, fmt.Errorf("sequence %d of %d is %v, and alone it is %v", i, count, sequences[i].Generated, first)
		}
	}
	if err := model.CheckGreedy(prompt, first); err != nil {
		return 0, err
	}
	return alone, g.CheckExact(sampled)
}
