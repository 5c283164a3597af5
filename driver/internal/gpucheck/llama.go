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
	if err := m.generate(g, model); err != nil {
		return err
	}
	return g.Close()
}

func (m *machine) generate(g *kernel.Generator, model *refllama.Model) error {
	prompt, tokens := model.Encode("the"), min(m.batches/10_000+2, model.Context/2)
	var first []int32
	for _, count := range []int{1, 16} {
		sequences, start := make([]*kernel.Sequence, count), time.Now()
		for i := range sequences {
			sequences[i] = &kernel.Sequence{Prompt: prompt, Sampling: kernel.Greedy, Want: tokens}
		}
		if err := g.Rehearse(0, m.host.MaxRows, sequences...); err != nil {
			return err
		}
		fmt.Printf("%s of weights, %d at once: %.0f tokens/s\n",
			humanize.Bytes(uint64(g.Describe().Resident[0].Bytes)), count, float64(count*tokens)/time.Since(start).Seconds())
		if first == nil {
			first = sequences[0].Generated
		}
		if i := slices.IndexFunc(sequences, func(s *kernel.Sequence) bool { return !slices.Equal(s.Generated, first) }); i >= 0 {
			return fmt.Errorf("sequence %d of %d is %v, and alone it is %v", i, count, sequences[i].Generated, first)
		}
	}
	if err := model.CheckGreedy(prompt, first); err != nil {
		return err
	}
	sampled := &kernel.Sequence{Prompt: prompt, Sampling: replica.Sampling{Temperature: 0.8, TopP: 0.9, Seed: 1}, Want: tokens}
	if err := g.Rehearse(0, m.host.MaxRows, sampled); err != nil {
		return err
	}
	return g.CheckExact(sampled)
}
