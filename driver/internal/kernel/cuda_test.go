package kernel

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/internal/cudatest"
	"github.com/nomad-caravan/caravan/internal/refsearch"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

func waitFor(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func TestOnAWholeCardAKernelIsLaunchedOnceAndBatchesMakeNoCUDACall(t *testing.T) {
	host, card := cudaHost(t)
	e := open(t, echoConfig(t), host)
	calls := card.Calls()
	flood(t, e, 20, func(int) { time.Sleep(5 * time.Millisecond) })
	if card.Launches() != 1 || card.Calls() != calls {
		t.Errorf("got %d launches and %d calls for batches, want 1 and 0", card.Launches(), card.Calls()-calls)
	}
}

func TestOnAShareAKernelLeavesWhenIdleAndComesBackOnDemand(t *testing.T) {
	host, card := cudaHost(t)
	host.GPUs.ShareGiB = 1
	e := open(t, echoConfig(t), host)
	for i := range int32(3) {
		waitFor(t, "the kernel to leave", func() bool { return card.RunningBlocks() == 0 })
		before := card.Launches()
		checkEcho(t, e, 3, int(i))
		if card.Launches() == before {
			t.Error("the batch ran with no launch")
		}
	}
	// These pauses straddle the moment at which the kernel leaves.
	flood(t, e, 60, func(i int) { time.Sleep(time.Duration(i%12) * time.Millisecond) })
}

func TestAKernelThatIsStoppedUnderLoadLosesNoBatchAndRunsNoneTwice(t *testing.T) {
	t.Run("for a display's watchdog", func(t *testing.T) {
		host, card := cudaHost(t)
		card.SetTimeout(true)
		countThroughRelaunches(t, host, card)
	})
	t.Run("for a neighbour under MPS", func(t *testing.T) {
		host, card := cudaHost(t)
		host.GPUs.ShareGiB = 1
		card.SetMPS(true)
		countThroughRelaunches(t, host, card)
	})
}

func countThroughRelaunches(t *testing.T, host engine.Host, card *cudatest.Double) {
	e := open(t, withBody(t, `
	for (int i = batch.thread; i < batch.in.x.size(); i += batch.threads) batch.out.y.data[i] = batch.in.x.data[i];
	if (batch.thread == 0 && batch.in.x[0][0] < 0) batch.out.y[0][0] = *batch.scratch<int>();
	else if (batch.thread == 0) ++*batch.scratch<int>();`, ".whole_card = true", ".block_threads = 32", ".scratch = 4"), host)

	sent := 0
	for before := card.Launches(); card.Launches() < before+3 && !t.Failed(); sent += 50 * e.Describe().Credits() {
		flood(t, e, 50, func(int) {})
	}
	if _, y, err := run(e, 1, -1); err != nil || int(y[0]) != sent {
		t.Errorf("the kernel counted %v batches, %v, want %d", y, err, sent)
	}
}

func TestTheDoubleShowsAMissingBarrier(t *testing.T) {
	// Each thread reads what one in the other block wrote.
	const body = `
	float* mirror = batch.scratch<float>();
	const int n = batch.in.x.size();
	for (int i = batch.thread; i < n; i += batch.threads) mirror[n - 1 - i] = batch.in.x.data[i];
	BARRIER;
	for (int i = batch.thread; i < n; i += batch.threads) batch.out.y.data[n - 1 - i] = mirror[i];`
	for barrier, want := range map[string]bool{"batch.sync()": true, "__syncthreads()": false, "": false} {
		host, _ := cudaHost(t)
		e := open(t, withBody(t, strings.Replace(body, "BARRIER", barrier, 1), ".whole_card = true", ".block_threads = 32", ".scratch = 256"), host)
		right := true
		for i := 0; i < 200 && right; i++ {
			x, y, err := run(e, 4, 100*i)
			if err != nil {
				t.Fatal(err)
			}
			right = slices.Equal(x, y)
		}
		if right != want {
			t.Errorf("with the barrier %q, all answers right: got %v, want %v", barrier, right, want)
		}
	}
}

func TestAFaultOnTheCardBreaksTheEngine(t *testing.T) {
	host, _ := cudaHost(t)
	c := withBody(t, `if (batch.thread == 0) *reinterpret_cast<volatile int*>(uint64_t(batch.rows)) = 1;`, ".block_threads = 32")
	c.Lanes = 1
	e := open(t, c, host)
	_, _, err := run(e, 1, 0)
	wantError(t, err, "faulted on Test double", "CUDA_ERROR_ILLEGAL_ADDRESS (700)")
	wantError(t, context.Cause(e.Broken()), "CUDA_ERROR_ILLEGAL_ADDRESS")
}

func TestAGridThatCannotBeResidentIsRefusedBeforeItsLaunch(t *testing.T) {
	host, card := cudaHost(t)
	c := echoConfig(t)
	c.Lanes = 3
	wantPermanent(t, c, host, "kernel.lanes: got 3, want at most the 2 that can be resident")
	if card.Launches() != 0 {
		t.Error("it was launched")
	}
}

func TestResidentDataAndScratchMustFitTheShare(t *testing.T) {
	host, _ := cudaHost(t)
	host.GPUs.ShareGiB = 1
	c := withBody(t, "", ".block_threads = 32", ".scratch = 600 << 20")
	c.Resident = []Resident{{Name: "table", Path: writeFile(t, "table.bin", nil)}}
	if err := os.Truncate(c.Resident[0].Path, 500<<20); err != nil {
		t.Fatal(err)
	}
	wantPermanent(t, c, host, "needs 1.1 GiB (500 MiB of resident data", "its share is 1.0 GiB")
}

func TestResidentDataLargerThanOneUploadArrivesWhole(t *testing.T) {
	host, _ := cudaHost(t)
	table := refsearch.Vectors(1, 5<<20, 1)
	c := withBody(t, `if (batch.thread < 16) batch.out.y[0][batch.thread] = batch.resident.table.data[batch.resident.table.rows - 16 + batch.thread];`, ".block_threads = 32")
	c.Resident = []Resident{{Name: "table", Path: writeFile(t, "table.bin", tensor.Data(table)), Datatype: tensor.FP32}}
	if _, y, err := run(open(t, c, host), 1, 0); err != nil || !slices.Equal(y, table[len(table)-16:]) {
		t.Errorf("got %v, %v", y, err)
	}
}
