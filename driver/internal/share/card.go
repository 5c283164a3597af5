package share

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nomad-caravan/caravan/internal/nomadtask"
	"github.com/nomad-caravan/caravan/internal/nvml"
)

// reportGap keeps a task that goes over again and again from crowding out its
// other events, of which Nomad keeps ten.
const reportGap = time.Minute

const advice = `raise the count of its device "nvidia/vram", or have it take less`

// watched is a task, and what its card's goroutine knows of it.
type watched struct {
	Task
	used int64
	// reported is when it was last said to be over, and ongoing that it has been since.
	reported time.Time
	ongoing  bool
	stopped  bool
}

func (t *watched) excess() int64 { return t.used - t.Bytes }

func (t *watched) overrun() string {
	return fmt.Sprintf("uses %d MiB of GPU memory, over its share of %d MiB", t.used/nvml.MiB, t.Bytes/nvml.MiB)
}

func (t *watched) report(now time.Time) {
	switch {
	case t.excess() <= 0:
		t.ongoing = false
	case !t.ongoing && now.Sub(t.reported) >= reportGap:
		t.reported, t.ongoing = now, true
		t.Report("The task " + t.overrun() + ", and will be stopped if the card runs short: " + advice)
	}
}

type card struct {
	library, uuid string
	proc          string // where /proc is mounted
	info          *nvml.Info
}

func find(path, uuid string) (nvml.Device, error) {
	library, err := nvml.Open(path)
	if err != nil {
		return nvml.Device{}, err
	}
	return library.Find(uuid)
}

// limit does nothing where the host has no such limits.
func limit(library string, t Task) error {
	if t.Cgroup == "" {
		return nil
	}
	device, err := find(library, t.Card)
	if err == nil {
		err = device.LimitMemory(t.Cgroup, t.Bytes)
	}
	switch {
	case nvml.Absent(err):
		return nil
	case err == nil:
		t.Report(fmt.Sprintf("NVIDIA's driver limits the task to %d MiB of GPU memory", t.Bytes/nvml.MiB))
	}
	return err
}

// check stops at most one task, and no other until that has gone.
func (c *card) check(tasks []*watched, now time.Time) error {
	free, bytes, err := c.read()
	if err != nil {
		return err
	}
	c.count(tasks, bytes)
	for _, t := range tasks {
		t.report(now)
	}
	worst := slices.MaxFunc(tasks, func(a, b *watched) int { return cmp.Compare(a.excess(), b.excess()) })
	if worst.excess() <= 0 || slices.ContainsFunc(tasks, func(t *watched) bool { return t.stopped }) {
		return nil
	}
	unused, err := c.unused(tasks, bytes)
	if free < unused {
		worst.stopped = true
		worst.Stop(fmt.Sprintf("the task %s, and the card has %d MiB free where other tasks have %d MiB left of their shares: %s",
			worst.overrun(), free/nvml.MiB, unused/nvml.MiB, advice))
	}
	return err
}

// read returns the card's free memory, and that of each of its processes.
func (c *card) read() (free int64, bytes map[int]int64, err error) {
	device, err := find(c.library, c.uuid)
	if err != nil {
		return 0, nil, err
	}
	if c.info == nil {
		info, err := device.Info()
		if err != nil {
			return 0, nil, err
		}
		c.info = &info
	}
	sample, err := device.SampleMemory(*c.info)
	if err != nil || sample.Memory == nil || sample.Processes == nil {
		return 0, nil, cmp.Or(err, errors.New("NVML does not give the card's memory by process"))
	}
	bytes, err = nomadtask.MemoryByPID(c.proc, sample.Processes)
	return sample.Memory.Free, bytes, err
}

// count includes a task's orphans, which become its supervisor's children.
func (c *card) count(tasks []*watched, bytes map[int]int64) {
	below := map[int]int64{}
	for pid, held := range bytes {
		for ancestor := range nomadtask.Ancestry(c.proc, pid) {
			below[ancestor] += held
		}
	}
	for _, t := range tasks {
		t.used = below[t.Supervisor]
	}
}

// unused is what the card's tasks may still allocate within their shares. After
// an error it leaves out the tasks of other drivers.
func (c *card) unused(tasks []*watched, bytes map[int]int64) (total int64, err error) {
	node, err := nomadtask.Scan(c.proc, slices.Collect(maps.Keys(bytes)))
	for _, t := range tasks {
		total += max(0, -t.excess())
		delete(node.Tasks, t.ID)
	}
	for _, other := range node.Usage(c.uuid, bytes) {
		total += max(0, -other.Excess())
	}
	return total, err
}
