package discovery

import (
	"context"
	"fmt"
	"net/http"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/internal/acl"
)

// Owners asks Nomad whose each service in Consul is. A replica's own word will not
// do: any job could then serve under a name in another's namespace.
type Owners struct {
	Client *nomad.Client
	// known is by allocation, and keeps those that were last listed.
	known map[string]Instance
}

// confirm gives each instance of an allocation its namespace and job. It leaves out
// one that Nomad has forgotten, or that is in a namespace which the token cannot read.
func (o *Owners) confirm(ctx context.Context, listed []Instance) ([]Instance, error) {
	confirmed, err := gather(ctx, listed, func(ctx context.Context, i Instance) ([]Instance, error) {
		if owner, known := o.known[i.AllocID]; known || i.AllocID == "" {
			i.Namespace, i.JobID = owner.Namespace, owner.JobID
			return []Instance{i}, nil
		}
		alloc, _, err := o.Client.Allocations().Info(i.AllocID, new(nomad.QueryOptions).WithContext(ctx))
		if acl.HasStatus(err, http.StatusNotFound) {
			return nil, nil
		}
		if err != nil {
			return nil, acl.Failed(err, fmt.Sprintf("ask Nomad whose Consul's service for %q is", i.Model), "read-job")
		}
		i.Namespace, i.JobID = alloc.Namespace, alloc.JobID
		return []Instance{i}, nil
	})
	if err != nil {
		return nil, err
	}
	o.known = map[string]Instance{}
	for _, i := range confirmed {
		o.known[i.AllocID] = i
	}
	return confirmed, nil
}
