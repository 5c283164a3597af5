package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/internal/nvml"
	"github.com/nomad-caravan/caravan/internal/nvml/smi"
)

// NVML averages utilization and power over as much as a second.
const settleTime = 2 * time.Second

func (m *machine) device() (nvml.Device, error) {
	library, err := nvml.Open("")
	if err != nil {
		return nvml.Device{}, err
	}
	device, err := library.Find(m.card.UUID)
	if err != nil {
		return device, fmt.Errorf("find %s in NVML: %w", m.card.UUID, err)
	}
	return device, nil
}

func (m *machine) idle(ctx context.Context) error {
	device, err := m.device()
	if err != nil {
		return notRun(err.Error())
	}
	info, err := device.Info()
	if err != nil {
		return err
	}
	read := func(state string) error {
		time.Sleep(settleTime)
		sample, err := device.Sample(info)
		fmt.Printf("%s: utilization %s, power %s\n", state, reading(sample.GPUUtilization, "%"), reading(sample.PowerW, " W"))
		return err
	}
	err = errors.Join(read("no kernel"), m.withEcho(ctx, func(engine.Engine) error { return read("a resident kernel") }))
	m.host.GPUs.ShareGiB = 1
	return errors.Join(err, m.withEcho(ctx, func(engine.Engine) error { return read("a kernel on a share") }))
}

func reading(value *int64, unit string) string {
	if value == nil {
		return "N/A"
	}
	return fmt.Sprint(*value, unit)
}

func (*machine) readings(ctx context.Context) error {
	library, err := nvml.Open("")
	if err != nil {
		return err
	}
	return smi.Compare(ctx, os.Stdout, library)
}
