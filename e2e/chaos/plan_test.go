package chaos

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// kind is a way to break the cluster. It returns once that is whole again.
type kind struct {
	// name and claims are filled in with the fault's NODE, MODEL and SCHEDULER.
	name string
	// Faults that share a claim never overlap.
	claims string
	do     func(*run, fault) error
}

// A fault that takes a replica away claims its model, or else the network. So of
// a model's three replicas one is always left alone, and so is one scheduler.
var kinds = []kind{
	{"kill the worker of MODEL on NODE", "MODEL", kill("worker")},
	{"pause the worker of MODEL on NODE", "MODEL", pause("worker")},
	{"restart the worker of MODEL on NODE", "MODEL", restartWorker},
	{"kill the supervisor of MODEL on NODE", "MODEL", kill("supervisor")},
	{"pause the supervisor of MODEL on NODE", "MODEL", pause("supervisor")},
	{"restart the supervisor of MODEL on NODE", "MODEL", restartSupervisor},
	{"pause the whole replica of MODEL on NODE", "MODEL", pause("supervisor", "worker")},
	{"kill the driver on NODE", "NODE", endPlugin(driver, syscall.SIGKILL)},
	{"pause the driver on NODE", "NODE", pausePlugin(driver)},
	{"restart the driver on NODE from a new file", "NODE", endPlugin(driver, syscall.SIGTERM)},
	{"kill the device plugin on NODE", "NODE", endPlugin(device, syscall.SIGKILL)},
	{"pause the device plugin on NODE", "NODE", pausePlugin(device)},
	{"restart the device plugin on NODE from a new file", "NODE", endPlugin(device, syscall.SIGTERM)},
	{"kill Nomad on NODE", "NODE", end(nomadClient, syscall.SIGKILL)},
	{"pause Nomad on NODE", "NODE", freeze(nomadClient, 2)},
	// A client that shuts down takes an unanswered report for delivered, and never sends it again.
	{"restart Nomad on NODE", "NODE server", end(nomadClient, syscall.SIGTERM)},
	{"kill Nomad's server", "server", end(nomadServer, syscall.SIGKILL)},
	{"pause Nomad's server", "server", freeze(nomadServer, 2)},
	{"restart Nomad's server", "server", end(nomadServer, syscall.SIGTERM)},
	{"kill Consul on NODE", "Consul", end(consulClient, syscall.SIGKILL)},
	{"pause Consul on NODE", "Consul", freeze(consulClient, 2)},
	{"restart Consul on NODE", "Consul", restartConsul(consulClient)},
	{"kill Consul's server", "Consul", end(consulServer, syscall.SIGKILL)},
	{"pause Consul's server", "Consul", freeze(consulServer, 2)},
	{"restart Consul's server", "Consul", restartConsul(consulServer)},
	{"kill scheduler SCHEDULER", "schedulers", endScheduler(syscall.SIGKILL)},
	{"pause scheduler SCHEDULER", "schedulers", freeze(aScheduler, 5)}, // Often for so long that replicas drop it.
	{"stop scheduler SCHEDULER while it holds slots and lanes", "schedulers network served stream", freezeHolder},
	{"restart scheduler SCHEDULER", "schedulers", endScheduler(syscall.SIGTERM)},
	{"fail a card on NODE", managed, failCard},
	{"roll MODEL", "MODEL rolls", roll},
	{"roll managed to a bad version that fails every request", "managed rolls", rollBadTemplate(managed, failsEveryRequest, "then answered")},
	{"roll managed to a bad version that exits on a request", "managed rolls", rollBadTemplate(managed, exitsOnARequest, "exited with status 7")},
	{"roll managed to a bad version that exits soon", "managed rolls", rollBadTemplate(managed, exitsSoon, "exited with status 7")},
	{"roll served to a bad version that answers 500", "served rolls network schedulers", rollBadServer},
	// Nomad may stop a second replica if it is disturbed, and this version is no replacement for the first.
	{"roll plain to a bad version that exits soon", "plain rolls network server a b c", rollBadJob},
	{"cut NODE off for a moment", "network NODE", cut(moment)},
	{"cut NODE off until its requests have ended", "network NODE", cut(requestsEnd)},
	{"cut NODE off until Nomad has lost it", "network NODE server rolls", cut(nodeIsLost)},
}

// fault is one use of a kind.
type fault struct {
	kind
	node, scheduler int
	model           string
	// lasts is the least time for which something stays broken.
	lasts time.Duration
}

func (f fault) fill(text string) string {
	return strings.NewReplacer("NODE", string(rune('a'+f.node)), "MODEL", f.model, "SCHEDULER", fmt.Sprint(f.scheduler)).Replace(text)
}

func (f fault) String() string { return f.fill(f.name) }

func (f fault) clashes(other fault) bool {
	theirs := strings.Fields(other.fill(other.claims))
	return slices.ContainsFunc(strings.Fields(f.fill(f.claims)), func(claim string) bool { return slices.Contains(theirs, claim) })
}

func kindsLike(pattern string) ([]kind, error) {
	like, err := regexp.Compile(pattern)
	if err != nil {
		return nil, err
	}
	chosen := slices.DeleteFunc(slices.Clone(kinds), func(k kind) bool { return !like.MatchString(k.name) })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no kind of fault in plan_test.go is like %q", pattern)
	}
	return chosen, nil
}

// plan deals the kinds like cards, so that none comes twice before all have come.
func plan(seed uint64, count int, kinds []kind) (faults []fault) {
	random := rand.New(rand.NewPCG(seed, 0))
	for len(faults) < count {
		for _, i := range random.Perm(len(kinds)) {
			faults = append(faults, fault{
				kind: kinds[i], node: random.IntN(nodeCount), scheduler: random.IntN(schedulerCount), model: modelNames[random.IntN(len(modelNames))],
				lasts: time.Duration(300+random.IntN(1500)) * time.Millisecond,
			})
		}
	}
	return faults[:count]
}

func TestASeedFixesAPlanThatHasEveryKind(t *testing.T) {
	if a, b, c := fmt.Sprint(plan(1, 50, kinds)), fmt.Sprint(plan(1, 50, kinds)), fmt.Sprint(plan(2, 50, kinds)); a != b || a == c {
		t.Errorf("want the first two alike and the third not:\n%s\n%s\n%s", a, b, c)
	}
	faults := plan(1, len(kinds), kinds)
	for _, k := range kinds {
		if !slices.ContainsFunc(faults, func(f fault) bool { return f.name == k.name }) {
			t.Errorf("%q is missing", k.name)
		}
	}
}
