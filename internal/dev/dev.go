// Package dev is one of the parts of the caravan binary.
package dev

import "github.com/spf13/cobra"

// Commands returns this part of the command line.
func Commands() []*cobra.Command { return nil }
