package e2e

import (
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

func TestMain(m *testing.M) { cluster.Main(m) }
