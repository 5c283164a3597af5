package simulate

import (
	"context"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/delay"
	"github.com/nomad-caravan/caravan/scheduler/internal/model"
)

// fleet is the replicas that a trace is played on.
type fleet struct {
	replicas, lanes int
	// The first slow of them take slowdown times as long.
	slow     int
	slowdown float64
	// promptTime and outputTime are for one token.
	promptTime, outputTime time.Duration
	cacheTokens            int64
	// affinity says that clients name their conversations.
	affinity bool
}

// routed is the result of a routing run. Times are in seconds, over the requests served.
type routed struct {
	Policy   string  `json:"policy"`
	Requests int     `json:"requests"`
	Refused  int     `json:"refused"`
	Mean     float64 `json:"mean_seconds"`
	P50      float64 `json:"p50_seconds"`
	P99      float64 `json:"p99_seconds"`
	// CacheHits is the part of the prompts' tokens that their replicas already held.
	CacheHits float64 `json:"cache_hit_percent"`
	ByReplica []int   `json:"requests_by_replica"`
}

// player is the outer loop around a live [model.Model], on a made-up clock. Each
// request is one row, which holds its index in the trace.
type player struct {
	fleet
	calls []call
	model *model.Model

	start, now, wake time.Time
	workers          map[*model.Replica]*worker
	running          []*job // by when they end
	latencies        []float64
	prompts, hits    int64
}

type worker struct {
	*model.Replica
	index, busyLanes, served int
	waiting                  []replica.Batch
	memory                   *delay.Memory
}

type job struct {
	on     *worker
	batch  replica.Batch
	call   call
	cached bool
	busy   time.Duration
	ends   time.Time
}

func play(ctx context.Context, calls []call, f fleet, limits model.Limits, routing model.Routing) (routed, error) {
	p := &player{fleet: f, calls: calls, start: time.Unix(0, 0), workers: map[*model.Replica]*worker{}}
	p.now = p.start
	var err error
	if p.model, err = model.New(p.now, "simulated", limits); err != nil {
		return routed{}, err
	}
	p.model.Route(routing)
	p.connect()
	for next := 0; ctx.Err() == nil; p.step() {
		arrival := time.Time{}
		if next < len(calls) {
			arrival = p.start.Add(calls[next].at)
		}
		switch p.now = earliest(arrival, p.nextEnd(), p.wake); p.now {
		case time.Time{}:
			return p.result(), nil
		case p.nextEnd():
			p.finish()
		case arrival:
			p.submit(next)
			next++
		}
	}
	return routed{}, ctx.Err()
}

func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

func (p *player) nextEnd() time.Time {
	if len(p.running) == 0 {
		return time.Time{}
	}
	return p.running[0].ends
}

func (p *player) connect() {
	endpoints := make([]model.Endpoint, p.replicas)
	for i := range endpoints {
		endpoints[i].AllocID = strconv.Itoa(i)
	}
	specs := []tensor.Spec{{Name: "call", Datatype: tensor.Int32}}
	d := replica.Description{
		Batching: replica.Batching{Policy: replica.PolicyFIFO, MaxRows: 1},
		Loaded:   replica.Loaded{Inputs: specs, Outputs: specs, Lanes: p.lanes},
	}
	p.model.List(p.now, endpoints)
	for i, r := range p.model.Step(p.now).Dial {
		p.workers[r] = &worker{Replica: r, index: i, memory: delay.NewMemory(p.cacheTokens)}
		p.model.Connected(r)
		p.model.Receive(p.now, r, replica.Ready{Description: d})
		p.model.Receive(p.now, r, replica.Grant{Credits: uint32(d.Credits())})
	}
	p.step()
}

func (p *player) submit(i int) {
	input := tensor.Tensor{Name: "call", Datatype: tensor.Int32, Shape: tensor.Shape{1}, Data: tensor.Data([]int32{int32(i)})}
	req := &model.Request{ID: strconv.Itoa(i), Deadline: p.now.Add(patience), Inputs: []tensor.Tensor{input}}
	if p.affinity {
		req.Affinity = p.calls[i].affinity()
	}
	_ = p.model.Submit(p.now, req) // One that is refused never gets a latency.
}

// patience ends a request that a pipeline's filters would hold for ever.
const patience = time.Hour

func (p *player) step() {
	actions := p.model.Step(p.now)
	p.wake = actions.Wake
	for _, s := range actions.Send {
		if batch, ok := s.Message.(replica.Batch); ok {
			w := p.workers[s.To]
			w.waiting = append(w.waiting, batch)
			p.startNext(w)
		}
	}
	for _, req := range actions.Ended {
		if _, err := req.Answer(); err == nil {
			p.latencies = append(p.latencies, p.now.Sub(req.Record().Arrived).Seconds())
		}
	}
}

func (p *player) startNext(w *worker) {
	if len(w.waiting) == 0 || w.busyLanes == p.lanes {
		return
	}
	j := &job{on: w, batch: w.waiting[0], call: p.calls[tensor.Numbers[int32](w.waiting[0].Inputs[0].Data)[0]]}
	w.waiting, w.busyLanes = w.waiting[1:], w.busyLanes+1

	prompt, hit := int64(j.call.prompt), w.memory.Resident(j.call.blocks)
	p.prompts, p.hits = p.prompts+prompt, p.hits+hit
	j.cached = w.memory.Start(j.call.tokens(), j.call.blocks)
	j.busy = time.Duration(prompt-hit)*p.promptTime + time.Duration(j.call.output)*p.outputTime
	if w.index < p.slow {
		j.busy = time.Duration(float64(j.busy) * p.slowdown)
	}
	j.ends = p.now.Add(j.busy)
	at, _ := slices.BinarySearchFunc(p.running, j.ends.Add(1), func(other *job, t time.Time) int { return other.ends.Compare(t) })
	p.running = slices.Insert(p.running, at, j)
}

func (c call) tokens() int64 { return int64(c.prompt + c.output) }

func (p *player) finish() {
	j, w := p.running[0], p.running[0].on
	if p.running = p.running[1:]; j.cached {
		w.memory.Finish(j.call.tokens(), j.call.blocks)
	}
	w.busyLanes, w.served = w.busyLanes-1, w.served+1
	p.model.Receive(p.now, w.Replica, replica.Result{ID: j.batch.ID, Outputs: j.batch.Inputs, Busy: j.busy})
	p.model.Receive(p.now, w.Replica, replica.Grant{Credits: 1})
	p.startNext(w)
}

func (p *player) result() routed {
	served := len(p.latencies)
	r := routed{Requests: len(p.calls), Refused: len(p.calls) - served, ByReplica: make([]int, p.replicas)}
	r.CacheHits = 100 * float64(p.hits) / float64(max(1, p.prompts))
	for _, w := range p.workers {
		r.ByReplica[w.index] = w.served
	}
	if served == 0 {
		return r
	}
	slices.Sort(p.latencies)
	quantile := func(q float64) float64 { return p.latencies[int(math.Ceil(q*float64(served)))-1] }
	r.P50, r.P99 = quantile(0.5), quantile(0.99)
	for _, latency := range p.latencies {
		r.Mean += latency / float64(served)
	}
	return r
}
