package sandbox

import "testing"

func TestDynamicUsersNeedTheirIDsInTheUserNamespace(t *testing.T) {
	for idMap, want := range map[string]bool{
		"         0          0 4294967295\n": true,
		"0 100000 65536\n":                   false,
		"0 1000 1\n1 100000 89999\n":         true,
		"0 1000 1\n1 100000 89998\n":         false,
	} {
		if got := mapsDynamicIDs(idMap); got != want {
			t.Errorf("%q: got %v, want %v", idMap, got, want)
		}
	}
}

func TestOnlyNomadsNamesAreDynamicUsers(t *testing.T) {
	for name, want := range map[string]bool{"nomad-80001": true, "nomad-0": false, "nomad-4294967296": false, "nomad--1": false, "nomad-": false, "root": false} {
		if user, _ := lookup(name); user.Dynamic != want {
			t.Errorf("%s: got %+v, want Dynamic to be %v", name, user, want)
		}
	}
}
