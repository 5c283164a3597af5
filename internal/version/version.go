// Package version names this build of Caravan.
package version

// Number must parse as a semantic version, or Nomad refuses to load the plugins.
const Number = "0.1.0"
