// Package chaos runs a cluster of three nodes under load, breaks it in a seeded
// order, and checks every request and what is left behind. `make chaos` runs it.
package chaos
