// Package peers measures Caravan beside other servers. `make bench` runs it, and
// docs/performance.md has the method and the results.
package peers
