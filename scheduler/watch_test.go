package scheduler

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

// offerCards gives the node "up" a shared card and a whole one that has failed, and the node "down" a whole one.
func (n *fakeNomad) offerCards() {
	node := func(name, status string, groups ...*nomad.NodeDeviceResource) *nomad.NodeListStub {
		return &nomad.NodeListStub{ID: name, Name: name, Status: status, SchedulingEligibility: "eligible", NodeResources: &nomad.NodeResources{Devices: groups}}
	}
	whole := func(d nomad.NodeDevice) *nomad.NodeDeviceResource {
		return &nomad.NodeDeviceResource{Vendor: "nvidia", Type: "gpu", Name: "H100", Instances: []*nomad.NodeDevice{&d}}
	}
	shared := &nomad.NodeDeviceResource{Vendor: "nvidia", Type: "vram", Name: "A", Attributes: map[string]*nomad.Attribute{"model": {StringVal: new("L4")}}}
	for i := range 8 {
		shared.Instances = append(shared.Instances, &nomad.NodeDevice{ID: fmt.Sprint("A:", i), Healthy: true})
	}
	holder := func(job, status string, shares ...string) *nomad.AllocationListStub {
		task := &nomad.AllocatedTaskResources{Devices: []*nomad.AllocatedDeviceResource{{Vendor: "nvidia", Type: "vram", Name: "A", DeviceIDs: shares}}}
		return &nomad.AllocationListStub{
			ID: job, NodeID: "up", Namespace: "team", JobID: job, ClientStatus: status,
			AllocatedResources: &nomad.AllocatedResources{Tasks: map[string]*nomad.AllocatedTaskResources{"t": task}},
		}
	}
	load := &nomad.DeviceStats{Stats: &nomad.StatObject{Attributes: map[string]*nomad.StatValue{
		"GPU utilization": {IntNumeratorVal: new(int64(40))}, "Memory state": {IntNumeratorVal: new(int64(1)), IntDenominatorVal: new(int64(8192))},
		"Temperature": {IntNumeratorVal: new(int64(50))}, "Power usage": {IntNumeratorVal: new(int64(70))},
	}}}
	n.change(func() {
		n.canned = map[string]any{
			"/v1/nodes": []any{
				node("up", "ready", shared, whole(nomad.NodeDevice{ID: "B", HealthDescription: "XID 79"})),
				node("down", "down", whole(nomad.NodeDevice{ID: "C", Healthy: true})),
			},
			"/v1/allocations": []any{
				holder("batch/dispatch-1-a", "running", "A:0"), holder("batch/dispatch-2-b", "pending", "A:1", "A:2"), holder("ended", "failed", "A:3"),
			},
			"/v1/client/stats": nomad.HostStats{DeviceStats: []*nomad.DeviceGroupStats{
				{Vendor: "nvidia", Type: "vram", Name: "A", InstanceStats: map[string]*nomad.DeviceStats{"A:0": load}},
			}},
		}
	})
}

func TestCardsHaveMetricsWithTheJobsThatHoldThem(t *testing.T) {
	n := startNomad(t)
	n.offerCards()
	r := startScheduler(t, n)
	metrics := r.get(t, "/metrics").want(t, http.StatusOK,
		"caravan_gpu_inventory_up 1\n",
		`caravan_gpu_info{nomad_node="up",offered="shared",product="L4",uuid="A"} 1`,
		`caravan_gpu_info{nomad_node="down",offered="whole",product="H100",uuid="C"} 1`,
		`caravan_gpu_healthy{nomad_node="up",uuid="A"} 1`, `caravan_gpu_healthy{nomad_node="up",uuid="B"} 0`,
		`caravan_gpu_utilization_ratio{nomad_node="up",uuid="A"} 0.4`,
		`caravan_gpu_allocations{nomad_job="batch",nomad_namespace="team",nomad_node="up",uuid="A"} 2`,
		`caravan_gpu_held_bytes{nomad_job="batch",nomad_namespace="team",nomad_node="up",uuid="A"} 3.221225472e+09`,
	).body
	wantNone(t, "the metrics", metrics, `nomad_job="ended"`, "dispatch-", `caravan_gpu_healthy{nomad_node="down"`, `caravan_gpu_utilization_ratio{nomad_node="up",uuid="B"`)
	wantNone(t, "the metrics without cards", r.get(t, "/metrics?gpus=false").want(t, http.StatusOK, "caravan_discovery_up").body, "caravan_gpu_")
	r.get(t, "/metrics?gpus=perhaps").want(t, http.StatusBadRequest, "true or false")
	r.get(t, "/api/v1/gpus").want(t, http.StatusOK, `"health":"unknown","reason":"its node is down"`, `"health":"unhealthy","reason":"XID 79"`)
}

func TestTheOtherMetricsOutlastNomad(t *testing.T) {
	n := startNomad(t)
	n.away.Store(true)
	r := startScheduler(t, n)
	r.get(t, "/metrics").want(t, http.StatusOK, "caravan_gpu_inventory_up 0\n", "caravan_denied_total")
	r.get(t, "/api/v1/gpus").want(t, http.StatusServiceUnavailable, "No cluster leader")
}

func TestTheOverviewHasTheLastErrorAndDecision(t *testing.T) {
	r := startModel(t, echoing(tensor.Int32, 4), echo)
	r.post(t, rows(1), api.HeaderTimeout, "1ns").want(t, http.StatusGatewayTimeout)
	r.post(t, rows(2), api.HeaderRequestID, "routed").wantRows(t, 2)
	var o api.Overview
	if err := json.Unmarshal([]byte(r.get(t, "/api/v1/overview").body), &o); err != nil || len(o.Routing) != 1 {
		t.Fatalf("got %v and %d decisions, want one", err, len(o.Routing))
	}
	wantText(t, string(o.Routing[0]), `"request":"routed"`, `"chosen":"`+o.Models[0].Replicas[0].AllocID)
	wantText(t, o.Trends["m"].LastError.Text, "deadline")
	r.get(t, "/api/v1/overview?after=noon").want(t, http.StatusBadRequest, "after: ")
}

func TestThePageNeedsNoKeyAndItsDataAnAdmins(t *testing.T) {
	k := startKeyed(t)
	page := k.stranger.call("/ui", "").want(t, http.StatusOK, "<title>Caravan</title>")
	if policy := page.header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("got the policy %q", policy)
	}
	for _, path := range []string{"/api/v1/overview", "/api/v1/gpus"} {
		k.stranger.call(path, "").want(t, http.StatusUnauthorized)
		k.scraper.call(path, "").want(t, http.StatusForbidden)
		k.admin.call(path, "").want(t, http.StatusOK)
	}
}
