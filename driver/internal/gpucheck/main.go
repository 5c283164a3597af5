// Gpu-check runs Caravan's GPU code on a real card and prints a report. It needs
// NVIDIA's driver and NVRTC, and the examples folder beside it.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-caravan/caravan/internal/version"
)

type check struct {
	name, claim string
	run         func(*machine, context.Context) error
}

var checks = []check{
	{"ready", "a kernel is ready after a round trip through every slot", (*machine).ready},
	{"sandbox", "so is one that runs as a task does, with only its own card's device nodes", (*machine).sandboxed},
	{"slots", "changing payloads come back right through reused slots", (*machine).slots},
	{"latency", "the ring's round trip, beside a launch and wait", (*machine).latency},
	{"relaunch", "a kernel that stops and is launched again loses no batch", (*machine).relaunch},
	{"search", "the search example equals the reference", (*machine).search},
	{"llama", "the llama example equals the reference, and is exact in any batch and in a replay", (*machine).llama},
	{"ptx", "a kernel built ahead as PTX runs", (*machine).ptx},
	{"onnx", "a model runs on ONNX Runtime's CUDA provider", (*machine).onnx},
	{"idle", "utilization and power with no work", (*machine).idle},
	{"neighbours", "two workers share the card", (*machine).neighbours},
	{"kill", "SIGKILL frees the card of a spinning kernel", (*machine).kill},
	{"fault", "a bad pointer ends its worker, and the card stays healthy", (*machine).fault},
	{"nvml", "the device plugin's readings agree with nvidia-smi's", (*machine).readings},
}

// roles are the other processes that checks start.
var roles = []check{
	{name: "spinner", run: (*machine).spinner},
	{name: "neighbour", run: (*machine).neighbour},
}

const (
	checkTimeout = 3 * time.Minute
	exitNotRun   = 3
)

// notRun is why a check cannot be made on this machine.
type notRun string

func (n notRun) Error() string { return string(n) }

func main() {
	var m machine
	flag.StringVar(&m.examples, "examples", "", "the examples folder (default: beside this program)")
	flag.IntVar(&m.batches, "batches", 1_000_000, "batches to send through reused slots; other checks send a fraction")
	flag.IntVar(&m.vectors, "vectors", 1_000_000, "vectors to search")
	flag.BoolVar(&m.tinyLlama, "tiny-llama", false, "give the llama example a model of 16 kB, and not of 105 MB")
	flag.StringVar(&m.python, "python", "python3", "a Python that has PyTorch, to measure the examples beside")
	only := flag.String("only", "", "make only the checks whose names match this regular expression")
	child := flag.String("child", "", "make one check in this process")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *child != "" {
		stop()
		err = m.runChild(context.Background(), *child)
	} else {
		err = m.report(ctx, *only)
		stop()
	}
	if err != nil {
		fmt.Println(err)
		if _, ok := errors.AsType[notRun](err); ok {
			os.Exit(exitNotRun)
		}
		os.Exit(1)
	}
}

func (m *machine) runChild(ctx context.Context, name string) error {
	if err := m.find(); err != nil {
		return err
	}
	for _, c := range slices.Concat(checks, roles) {
		if c.name == name {
			return c.run(m, ctx)
		}
	}
	return fmt.Errorf("no check is named %q", name)
}

// report gives each check a process, since a CUDA fault ruins the one that it happens in.
func (m *machine) report(ctx context.Context, only string) error {
	wanted, err := regexp.Compile(only)
	if err != nil {
		return fmt.Errorf("-only: %w", err)
	}
	if err := m.find(); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "gpu-check-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	fmt.Printf("Caravan %s on %s (sm_%d, %d SMs), NVRTC %s\n\n", version.Number, m.card.Name, m.card.Arch, m.card.SMs, m.nvrtc.Version)

	counts := map[string]int{}
	for _, c := range checks {
		if !wanted.MatchString(c.name) || ctx.Err() != nil {
			continue
		}
		outcome, notes := runInChild(ctx, c.name, scratch)
		counts[outcome]++
		fmt.Printf("%-8s %s: %s\n", outcome, c.name, c.claim)
		for line := range strings.Lines(notes) {
			fmt.Print("           ", line)
		}
	}
	summary := fmt.Sprintf("\n%s: %d ok, %d failed, %d not run", m.card.Name, counts["ok"], counts["FAILED"], counts["not run"])
	if counts["FAILED"] > 0 || len(counts) == 0 {
		return errors.New(summary)
	}
	fmt.Println(summary)
	return nil
}

func runInChild(ctx context.Context, name, scratch string) (outcome, notes string) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var output bytes.Buffer
	cmd := command(ctx, name, "TMPDIR="+scratch, "CUDA_MODULE_LOADING=EAGER", "CUDA_LAUNCH_BLOCKING=0")
	cmd.Stdout, cmd.Stderr = &output, &output
	err := cmd.Run()
	switch {
	case err == nil:
		return "ok", output.String()
	case cmd.ProcessState.ExitCode() == exitNotRun:
		return "not run", output.String()
	case cmd.ProcessState.ExitCode() != 1:
		fmt.Fprintln(&output, errors.Join(err, ctx.Err()))
	}
	return "FAILED", output.String()
}

// command is this program again, with the same flags, to make one check or play one role.
func command(ctx context.Context, name string, env ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/proc/self/exe", slices.Concat(os.Args[1:], []string{"-child", name})...)
	cmd.Env, cmd.Stderr, cmd.WaitDelay = append(os.Environ(), env...), os.Stderr, 10*time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}
