package sandbox

import (
	"path/filepath"
	"slices"
)

// SystemFolders hold the system's programs and libraries.
var SystemFolders = Folders{"/bin", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr"}

// systemFiles are patterns for what programs need of /etc. The rest of it holds such
// things as the agent's config, which is often readable to all. Landlock hides no
// file, so a library that finds one and may not open it often fails.
var systemFiles = []string{
	"/etc/alternatives", "/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d",
	"/etc/group", "/etc/passwd", "/etc/nsswitch.conf",
	"/etc/gai.conf", "/etc/host.conf", "/etc/hosts", "/etc/protocols", "/etc/resolv.conf", "/etc/services",
	"/etc/ca-certificates", "/etc/crypto-policies", "/etc/pki/ca-trust", "/etc/pki/tls/cert.pem", "/etc/pki/tls/certs",
	"/etc/pki/tls/openssl.cnf", "/etc/ssl/cert.pem", "/etc/ssl/certs", "/etc/ssl/openssl.cnf",
	"/etc/gnutls/config", "/etc/hostname", "/etc/networks",
	"/etc/inputrc", "/etc/locale.alias", "/etc/localtime", "/etc/terminfo", "/etc/timezone",
	"/etc/*-release", "/etc/debian_version",
	"/etc/mime.types", "/etc/apache*/mime.types", "/etc/httpd/mime.types", "/etc/httpd/conf/mime.types", "/etc/magic", "/etc/magic.mime",
	"/etc/python3*", "/etc/matplotlibrc", "/etc/fonts",
	"/etc/OpenCL/vendors", "/etc/glvnd", "/etc/libibverbs.d", "/etc/nccl.conf", "/etc/vulkan",
}

// System returns what every task gets of the host.
func System(ownRoot bool) []Grant {
	grants := slices.Concat(
		All(Read, SystemFolders...),
		matches(Read, systemFiles...),
		All(Read, "/sys"),
		// CUDA names its threads by writing to /proc.
		All(Use, "/proc", "/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"),
	)
	if !ownRoot {
		return append(grants, Grant{Path: "/dev/shm", Access: Write})
	}
	return slices.Concat(grants, All(Scratch, "/dev/shm", "/tmp"), All(See, "/dev/pts"))
}

// SystemLinks returns the links that programs expect in a root folder.
func SystemLinks() map[string]string {
	return map[string]string{
		"/dev/fd":     "/proc/self/fd",
		"/dev/stdin":  "/proc/self/fd/0",
		"/dev/stdout": "/proc/self/fd/1",
		"/dev/stderr": "/proc/self/fd/2",
	}
}

// All grants the same access to each path.
func All(access Access, paths ...string) []Grant {
	grants := make([]Grant, len(paths))
	for i, path := range paths {
		grants[i] = Grant{Path: path, Access: access}
	}
	return grants
}

// matches grants the same access to each path that a pattern matches.
func matches(access Access, patterns ...string) (grants []Grant) {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern) // What is no pattern matches nothing.
		grants = append(grants, All(access, paths...)...)
	}
	return grants
}

// Compiler returns what it takes to run a compiler: the parts of a toolchain
// beside its folder, and nothing else that lies there.
func Compiler(path string) []Grant {
	var grants []Grant
	for _, file := range beyondSystem(path) {
		grants = append(grants, Grant{Path: filepath.Dir(file), Access: Read})
		prefix := filepath.Dir(filepath.Dir(file))
		for _, part := range []string{"include", "lib", "lib64", "libexec", "*-linux-*"} {
			grants = append(grants, matches(Read, filepath.Join(prefix, part))...)
		}
	}
	return grants
}

// beyondSystem returns a file's path and its real one, less those that every task has.
func beyondSystem(path string) []string {
	resolved, err := filepath.EvalSymlinks(path)
	if path == "" || err != nil {
		return nil
	}
	return slices.DeleteFunc([]string{path, resolved}, SystemFolders.Hold)
}
