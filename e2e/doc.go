// Package e2e holds the tests that run Caravan on real Nomad and Consul agents.
package e2e
