// Package driver is one of the parts of the caravan binary.
package driver

import "github.com/spf13/cobra"

// Commands returns this part of the command line.
func Commands() []*cobra.Command { return nil }

// Serve runs the plugin until Nomad ends it.
func Serve() {}
