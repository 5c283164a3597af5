package chaos

import (
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

// The defects that testdata/add.cu knows.
const (
	failsEveryRequest = "fails every request"
	exitsOnARequest   = "exits on a request"
	exitsSoon         = "exits soon"
)

// rollBadTemplate runs a version with a defect, which the schedulers must revert for that reason.
func rollBadTemplate(name, defect, reason string) func(*run, fault) error {
	return func(r *run, _ fault) error {
		good := r.model(name)
		bad := *good
		bad.Defect = defect
		return inTurn(
			func() error { return r.awaitRoll(name, api.DeploymentStatusSuccessful, "") },
			func() error { return r.submit(&bad) },
			func() error { return r.awaitRoll(name, api.DeploymentStatusFailed, reason) },
			func() error { return r.awaitReplicasOf(good) },
			func() error { return r.submit(good) },
			func() error { return r.awaitRoll(name, api.DeploymentStatusSuccessful, "") },
		)
	}
}

// rollBadServer brings its own clients, as [served] has no others.
func rollBadServer(r *run, f fault) error {
	if err := r.awaitReplicasOf(r.model(served)); err != nil {
		return err
	}
	stop := r.saturate(r.schedulers[f.scheduler], served, served)
	err := rollBadTemplate(served, failsEveryRequest, "500 Internal Server Error")(r, f)
	return errors.Join(err, stop())
}

// awaitRoll asks what `caravan status --wait` does, of any scheduler that answers.
func (r *run) awaitRoll(model, status, reason string) error {
	return r.await("the roll of "+model+" to have "+status, func() (err error) {
		for _, s := range r.schedulers {
			var rolls []struct{ Status, Description string }
			if err = getJSON(control, s.url+"/api/v1/models/"+model+"/rolls", &rolls); err != nil {
				continue
			}
			if len(rolls) == 1 && rolls[0].Status == status && strings.Contains(rolls[0].Description, reason) {
				return nil
			}
			err = fmt.Errorf("got %+v, want %q", rolls, reason)
		}
		return err
	})
}

// rollBadJob runs a version that keeps crashing, which Nomad must revert.
func rollBadJob(r *run, _ fault) error {
	good := r.model(plain)
	bad := *good
	bad.Defect = exitsSoon
	return inTurn(
		func() error { return r.awaitStable(good) },
		func() error { return r.submit(&bad) },
		func() error { return r.awaitStable(good) },
		func() error { return r.awaitReplicasOf(good) },
	)
}

// awaitStable waits until the job's present version has no defect, and has been deployed.
func (r *run) awaitStable(m *model) error {
	return r.await("a good version of "+m.Name, func() error {
		job, _, err := r.nomad.Jobs().Info(m.Name, nil)
		if err != nil {
			return err
		}
		d, _, err := r.nomad.Jobs().LatestDeployment(m.Name, nil)
		if err != nil || d == nil || d.JobVersion != *job.Version {
			return errors.Join(err, errors.New("it has no deployment"))
		}
		return errors.Join(cluster.Want(job.TaskGroups[0].Tasks[0].Env["DEFECT"], ""), cluster.Want(d.Status, api.DeploymentStatusSuccessful))
	})
}
