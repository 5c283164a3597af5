package driver

import (
	"context"
	"errors"
	"time"

	"github.com/nomad-caravan/caravan/driver/internal/buildcache"
	"github.com/nomad-caravan/caravan/driver/internal/sandbox"
	"github.com/nomad-caravan/caravan/driver/internal/supervisor"
	"github.com/nomad-caravan/caravan/internal/nomadplugin/pb"
)

func (p *plugin) cache(task *pb.TaskConfig) buildcache.Cache {
	return buildcache.Cache{Dir: nodeFolder(task, "builds"), MaxBytes: int64(p.config.BuildCacheMB) << 20}
}

func cacheOwner(task *pb.TaskConfig, user sandbox.User) buildcache.Owner {
	return buildcache.Owner{
		Namespace: task.GetNamespace(), Job: task.GetJobId(), Group: task.GetTaskGroupName(), Task: task.GetName(),
		UID: user.UID, GID: user.GID,
	}
}

// cachePath chooses the folder on the host that is to be the task's build cache.
func (p *plugin) cachePath(task *pb.TaskConfig, user sandbox.User) (string, error) {
	if !user.Dynamic {
		return p.cache(task).Path(cacheOwner(task, user)), nil
	}
	// The same task is nobody where there are no dynamic users, and may have left builds.
	nobody, err := sandbox.LookupUser("nobody")
	return p.cache(task).Vacant(cacheOwner(task, nobody), string(supervisorDir(task)), isRunning), err
}

// isRunning reports whether a supervisor's folder has a task, and is true in doubt.
func isRunning(dir string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	record, err := supervisor.Dir(dir).Record(ctx)
	return !record.Ended && !errors.Is(err, supervisor.ErrLost)
}

func (p *plugin) makeCache(task *pb.TaskConfig, spec supervisor.Spec) error {
	user := spec.Sandbox.User
	if !user.Dynamic {
		return p.cache(task).Make(cacheOwner(task, user))
	}
	return p.cache(task).Lease(spec.Sandbox.HostPath(spec.Worker.CacheDir), string(spec.Dir), user.UID, user.GID)
}
