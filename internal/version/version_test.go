package version

import (
	"testing"

	semver "github.com/hashicorp/go-version"
)

func TestEveryKindOfBuildHasAVersionThatNomadAccepts(t *testing.T) {
	for _, tc := range []struct{ stamp, module, want string }{
		{"1.2.3", "v0.4.0", "1.2.3"},
		{"", "v0.4.0", "0.4.0"},
		{"", "v0.4.1-0.20261226115826-8261978abcde", "0.4.1-0.20261226115826-8261978abcde"},
		{"", "v0.0.0-20261226115826-8261978abcde+dirty", "0.1.0-dev.20261226115826-8261978abcde+dirty"},
		{"", "(devel)", "0.1.0-dev"},
		{"", "", "0.1.0-dev"},
	} {
		got := number(tc.stamp, tc.module)
		if _, err := semver.NewSemver(got); got != tc.want || err != nil {
			t.Errorf("%+v: got %q, %v", tc, got, err)
		}
	}
}
