package driver

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/driver/internal/buildcache"
	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/sandbox"
	"github.com/nomad-caravan/caravan/driver/internal/supervisor"
	"github.com/nomad-caravan/caravan/internal/nomadplugin/pb"
)

// view is what a task sees of the node, in the paths that it uses.
type view struct {
	sandbox.Spec
	// folders are where its config may name files.
	folders sandbox.Folders
	cache   string
}

// Where things are in a task's own root folder. Nomad expects /alloc, /local and /secrets.
const (
	rootTask  = "/task"
	rootAlloc = "/alloc"
	rootCache = "/.caravan/builds"
)

const resolvConfName = "resolv.conf"

func (p *plugin) view(task *pb.TaskConfig, dir supervisor.Dir, tools engine.Tools) (view, error) {
	if p.landlock() == 0 && !p.config.AllowNoLandlock {
		return view{}, errors.New(noLandlock)
	}
	user, userErr := p.user(task.GetUser())
	cpus, cpusErr := parseCPUs(task.GetResources().GetLinux().GetCpusetCpus())
	if err := cmp.Or(userErr, cpusErr); err != nil {
		return view{}, err
	}
	v := view{folders: slices.Clone(p.config.AllowPaths), Spec: sandbox.Spec{
		User:     user,
		Landlock: p.landlock() > 0,
		OwnRoot:  p.ownRoot(),
		Network:  task.GetNetworkIsolation().GetPath(),
		CPUs:     cpus,
		Grants: slices.Concat(
			sandbox.System(p.ownRoot()),
			sandbox.All(sandbox.Read, p.config.AllowPaths...),
			sandbox.Compiler(tools.Compiler),
			sandbox.Library(append(tools.NVRTCs(), tools.CUDADriver, tools.ONNXRuntime)...),
			sandbox.Libraries(tools.LibraryPath...),
		),
	}}
	for _, device := range task.GetDevices() {
		v.Grants = append(v.Grants, sandbox.Grant{Path: device.GetHostPath(), Access: sandbox.Use})
	}
	cache := p.cache(task).Path(cacheOwner(task, user))
	if !v.OwnRoot {
		return v, v.useHostPaths(task, cache)
	}
	v.useOwnRoot(task, dir, cache)
	return v, v.addVolumes(task.GetMounts())
}

func (p *plugin) user(name string) (sandbox.User, error) {
	user, err := sandbox.LookupUser(name)
	if err != nil {
		return user, fmt.Errorf("user: %w", err)
	}
	if user.UID == 0 && !p.config.AllowRoot {
		return user, fmt.Errorf("user: %q is refused, unless the plugin's config sets allow_root = true", name)
	}
	if info, err := os.Stat(sandbox.Self); err == nil && user.UID != os.Geteuid() && info.Mode()&0o001 == 0 {
		return user, fmt.Errorf("user: %s cannot run the plugin's file, whose mode is %#o; make it 0755", user.Name, info.Mode().Perm())
	}
	return user, nil
}

func cacheOwner(task *pb.TaskConfig, user sandbox.User) buildcache.Owner {
	return buildcache.Owner{
		Namespace: task.GetNamespace(), Job: task.GetJobId(), Group: task.GetTaskGroupName(), Task: task.GetName(),
		UID: user.UID, GID: user.GID,
	}
}

// Both kinds of view name only folders whose parents the task cannot write to,
// so that it cannot swap one for a link before its next start.

func (v *view) useHostPaths(task *pb.TaskConfig, cache string) error {
	v.Dir, v.cache = taskFolder(task), cache
	v.folders = append(v.folders, v.Dir, sharedFolder(task))
	v.Grants = append(v.Grants, sandbox.All(sandbox.Write, v.Dir, sharedFolder(task), cache)...)
	const needsRoot = "needs an agent that runs as root and may mount, on Linux 5.12 or later"
	switch {
	case len(task.GetMounts()) > 0:
		return errors.New("volume_mount: " + needsRoot + "; allow_paths works under any")
	case resolvConf(task.GetDns()) != nil:
		return errors.New("network.dns: " + needsRoot)
	}
	return nil
}

func (v *view) useOwnRoot(task *pb.TaskConfig, dir supervisor.Dir, cache string) {
	v.Dir, v.cache = rootTask, rootCache
	v.folders = append(v.folders, rootTask, rootAlloc, "/local", "/secrets")
	v.Links = sandbox.SystemLinks()
	v.Links["/local"], v.Links["/secrets"] = rootTask+"/local", rootTask+"/secrets"

	// The agent's data may lie within a grant, such as /usr or one of allow_paths.
	allocations := filepath.Dir(task.GetAllocDir())
	v.Grants = append(v.Grants, sandbox.Grant{Path: allocations, Access: sandbox.Hide})
	if filepath.Base(allocations) == "alloc" {
		v.Grants = append(v.Grants, sandbox.Grant{Path: filepath.Dir(allocations), Access: sandbox.Hide})
	}
	v.Mounts = []sandbox.Grant{
		{Path: rootTask, Source: taskFolder(task), Access: sandbox.Write},
		// Nomad keeps a Vault token there that the job asked not to be given.
		{Path: rootTask + "/private", Access: sandbox.Hide},
		{Path: rootAlloc, Source: sharedFolder(task), Access: sandbox.Write},
		{Path: rootCache, Source: cache, Access: sandbox.Write},
	}
	if resolvConf(task.GetDns()) != nil {
		v.Mounts = append(v.Mounts, sandbox.Grant{Path: "/etc/resolv.conf", Source: dir.File(resolvConfName), Access: sandbox.Read})
	}
}

func (v *view) addVolumes(mounts []*pb.Mount) error {
	var volumes []sandbox.Grant
	for _, m := range mounts {
		volume := sandbox.Grant{
			Path:    sandbox.Absolute(v.Dir, m.GetTaskPath()),
			Source:  m.GetHostPath(),
			Access:  sandbox.Write,
			Private: m.GetPropagationMode() == "private",
		}
		if m.GetReadOnly() {
			volume.Access = sandbox.Read
		}
		if slices.Contains([]string{"/", rootTask, rootAlloc}, volume.Path) {
			return fmt.Errorf("volume_mount.destination: %q would hide the task's own folders", m.GetTaskPath())
		}
		volumes, v.folders = append(volumes, volume), append(v.folders, volume.Path)
	}
	// A volume comes before those that lie within it.
	slices.SortFunc(volumes, func(a, b sandbox.Grant) int { return cmp.Compare(a.Path, b.Path) })
	v.Mounts = append(v.Mounts, volumes...)
	return nil
}

// resolvConf returns the file for a group's dns block, or nil if it has none.
func resolvConf(dns *pb.DNSConfig) (file []byte) {
	servers := dns.GetServers()
	if len(servers)+len(dns.GetSearches())+len(dns.GetOptions()) == 0 {
		return nil
	}
	if len(servers) == 0 {
		file, _ = os.ReadFile("/etc/resolv.conf") // A host may have none. Later lines win.
		file = append(file, '\n')
	}
	for _, server := range servers {
		file = fmt.Appendf(file, "nameserver %s\n", server)
	}
	if searches := dns.GetSearches(); len(searches) > 0 {
		file = fmt.Appendf(file, "search %s\n", strings.Join(searches, " "))
	}
	for _, option := range dns.GetOptions() {
		file = fmt.Appendf(file, "options %s\n", option)
	}
	return file
}
