// Package version names this build of Caravan.
package version

import (
	"runtime/debug"
	"strings"
)

// unreleased is for a build that knows of no tag.
const unreleased = "0.1.0-dev"

// stamp is set by the linker, for `make dist VERSION=1.2.3`.
var stamp string

// Number must parse as a semantic version, or Nomad refuses to load the plugins.
var Number = number(stamp, moduleVersion())

// moduleVersion is what the go command made of the clone's tags and last commit.
func moduleVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return ""
}

func number(stamp, module string) string {
	if stamp != "" {
		return stamp
	}
	if commit, untagged := strings.CutPrefix(module, "v0.0.0-"); untagged {
		return unreleased + "." + commit
	}
	if tagged, ok := strings.CutPrefix(module, "v"); ok {
		return tagged
	}
	return unreleased
}
