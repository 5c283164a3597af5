package discovery

import (
	"context"
	"fmt"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/internal/acl"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

// Nomad lists Nomad's own services, in every namespace that its token may read.
type Nomad struct {
	Client *nomad.Client
	// Namespace is the one that the token must be able to read.
	Namespace string
}

// Name implements [Source].
func (Nomad) Name() string { return "nomad" }

type nomadService struct{ namespace, name string }

// List implements [Source]. One blocking query serves for every model, since
// its index moves with any registration.
func (n Nomad) List(ctx context.Context, index uint64) ([]Instance, uint64, error) {
	query := nomad.QueryOptions{Namespace: nomad.AllNamespacesNamespace, WaitIndex: index, WaitTime: waitTime}
	namespaces, meta, err := n.Client.Services().List(query.WithContext(ctx))
	if err != nil {
		return nil, 0, acl.Failed(err, "list Nomad's services", acl.In(n.Namespace, "read-job"))
	}
	if len(namespaces) == 0 { // Nomad leaves out what a token may not read, and says nothing.
		return nil, meta.LastIndex, n.mayRead(ctx)
	}
	var services []nomadService
	for _, namespace := range namespaces {
		for _, s := range namespace.Services {
			if Tagged(s.Tags) {
				services = append(services, nomadService{namespace.Namespace, s.ServiceName})
			}
		}
	}
	instances, err := gather(ctx, services, n.instances)
	return instances, meta.LastIndex, err
}

func (n Nomad) mayRead(ctx context.Context) error {
	_, _, err := n.Client.Services().List((&nomad.QueryOptions{Namespace: n.Namespace}).WithContext(ctx))
	return acl.Failed(err, "list Nomad's services", acl.In(n.Namespace, "read-job"))
}

func (n Nomad) instances(ctx context.Context, s nomadService) (instances []Instance, err error) {
	query := nomad.QueryOptions{Namespace: s.namespace}
	registrations, _, err := n.Client.Services().Get(s.name, query.WithContext(ctx))
	if err != nil {
		return nil, fmt.Errorf("read Nomad's service %q: %w", s.name, err)
	}
	for _, r := range registrations {
		if Tagged(r.Tags) {
			i := instance(r.ServiceName, r.Tags, r.Address, r.Port)
			i.Namespace, i.AllocID, i.JobID = r.Namespace, r.AllocID, r.JobID
			instances = append(instances, i)
		}
	}
	return instances, nil
}

// Rolling reports whether a job runs allocations of more than one version. An update
// in place, such as a change of count, gives every allocation the new version at once.
func (n Nomad) Rolling(ctx context.Context, namespace, jobID string) (bool, error) {
	allocs, _, err := n.Client.Jobs().Allocations(jobID, false, (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx))
	if err != nil {
		return false, fmt.Errorf("read the allocations of job %q from Nomad: %w", jobID, err)
	}
	versions := map[uint64]bool{}
	for _, a := range allocs {
		if a.ClientStatus == nomad.AllocClientStatusPending || a.ClientStatus == nomad.AllocClientStatusRunning {
			versions[a.JobVersion] = true
		}
	}
	return len(versions) > 1, nil
}

// Rolls returns a job's deployments, newest first. A job that is not there has
// none. A version that Nomad has yet to evaluate stands first, as a pending one.
func (n Nomad) Rolls(ctx context.Context, namespace, jobID string) (rolls []api.Roll, err error) {
	query := (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx)
	evaluations, _, err := n.Client.Jobs().Evaluations(jobID, query)
	if err != nil {
		return nil, fmt.Errorf("read the evaluations of job %q from Nomad: %w", jobID, err)
	}
	for _, e := range evaluations {
		if e.Status == nomad.EvalStatusPending && e.TriggeredBy == "job-register" {
			rolls = append(rolls, api.Roll{ID: e.ID, JobID: jobID, Status: nomad.DeploymentStatusPending})
		}
	}
	deployments, _, err := n.Client.Jobs().Deployments(jobID, false, query)
	if err != nil {
		return nil, fmt.Errorf("read the deployments of job %q from Nomad: %w", jobID, err)
	}
	for _, d := range deployments {
		rolls = append(rolls, api.Roll{ID: d.ID, JobID: jobID, JobVersion: d.JobVersion, Status: d.Status, Description: d.StatusDescription})
	}
	return rolls, nil
}
