package gateway

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
	"github.com/nomad-caravan/caravan/scheduler/internal/dispatch"
)

func (g *gateway) routeControl() {
	d := g.Dispatcher
	g.handleJSON(http.MethodGet, "/api/v1/status", g.status)
	g.handleJSON(http.MethodGet, "/api/v1/models/{model}/rolls", g.rolls)
	g.handleJSON(http.MethodGet, "/api/v1/models/{model}/decisions", g.decisions)
	g.handleJSON(http.MethodPost, "/api/v1/models/{model}/wake", g.wake)
	g.handleJSON(http.MethodGet, "/api/v1/config", func(*http.Request) (any, error) { return g.Settings, nil })
	g.handleJSON(http.MethodGet, "/api/v1/requests", func(r *http.Request) (any, error) {
		return d.Requests(r.FormValue("model"), r.FormValue("ended") == "true"), nil
	})
	g.handleJSON(http.MethodGet, "/api/v1/requests/{id}", func(r *http.Request) (any, error) {
		return d.Request(r.FormValue("model"), r.PathValue("id"))
	})

	steer := func(r *http.Request, change dispatch.Steering) (any, error) {
		return d.Steer(r.URL.Query().Get("model"), r.PathValue("id"), change)
	}
	for verb, change := range map[string]dispatch.Steering{"cancel": cancel, "preempt": dispatch.Keeper.Preempt, "resume": dispatch.Keeper.Resume} {
		g.handleJSON(http.MethodPost, "/api/v1/requests/{id}/"+verb, func(r *http.Request) (any, error) { return steer(r, change) })
	}
	g.handleJSON(http.MethodPost, "/api/v1/requests/{id}/priority", func(r *http.Request) (any, error) {
		var change api.PriorityChange
		err := json.NewDecoder(io.LimitReader(r.Body, smallBodyBytes)).Decode(&change)
		if err == nil && change.Priority == nil {
			err = errors.New("got no priority")
		}
		if err != nil {
			return nil, api.Errorf(api.Invalid, `want a body such as {"priority": "high"}: %w`, err)
		}
		return steer(r, func(k dispatch.Keeper, now time.Time, id string) error {
			return k.SetPriority(now, id, *change.Priority)
		})
	})
}

func cancel(k dispatch.Keeper, now time.Time, id string) error {
	return k.Cancel(now, id, api.Errorf(api.Cancelled, "an operator cancelled the request"))
}

func (g *gateway) status(r *http.Request) (any, error) {
	s := g.Dispatcher.Status()
	if name := r.FormValue("model"); name != "" {
		m, err := g.Dispatcher.Model(name)
		if err != nil {
			return nil, err
		}
		s.Models = []api.Model{m.Status()}
	}
	return s, nil
}

func (g *gateway) wake(r *http.Request) (any, error) {
	m, err := g.Dispatcher.Model(r.PathValue("model"))
	if err != nil {
		return nil, err
	}
	m.Wake()
	return m.Status(), nil
}

func (g *gateway) decisions(r *http.Request) (any, error) {
	m, err := g.Dispatcher.Model(r.PathValue("model"))
	if err != nil {
		return nil, err
	}
	e := api.Explanation{Model: m.Status(), Decisions: []api.Decision{}}
	if len(e.Model.Templates) > 0 {
		_, name := g.Dispatcher.Resolve(r.PathValue("model"))
		if err := g.Placer.Explain(r.Context(), name, &e); err != nil {
			return nil, &api.Error{Outcome: api.Unavailable, Err: err}
		}
	}
	return e, nil
}

// rolls returns the deployments of the jobs that serve a model. While no replica
// names its job, it tries the job with the model's own name.
func (g *gateway) rolls(r *http.Request) (any, error) {
	all := []api.Roll{}
	if g.Rolls == nil {
		return all, nil
	}
	namespace, name := g.Dispatcher.Resolve(r.PathValue("model"))
	var jobs []string
	if m, err := g.Dispatcher.Model(r.PathValue("model")); err == nil {
		status := m.Status()
		if len(status.Templates) > 0 && !status.Templates[0].ByNomad {
			return g.Placer.Rolls(r.Context(), status.Templates[0])
		}
		for _, replica := range status.Replicas {
			if replica.JobID != "" && !slices.Contains(jobs, replica.JobID) {
				jobs = append(jobs, replica.JobID)
			}
		}
	}
	if len(jobs) == 0 {
		jobs = []string{name}
	}
	for _, job := range jobs {
		rolls, err := g.Rolls(r.Context(), namespace, job)
		if err != nil {
			return nil, &api.Error{Outcome: api.Unavailable, Err: err}
		}
		all = append(all, rolls...)
	}
	return all, nil
}
