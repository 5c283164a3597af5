// Package vm tests Caravan as most hosts have it: installed from the .deb, under
// systemd and cgroup v2. The tests change the whole system, so they have the build
// tag vm, and run only in the guest that `make vm-test` boots.
package vm
