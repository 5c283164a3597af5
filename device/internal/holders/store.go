package holders

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nomad-caravan/caravan/device/internal/statefile"
)

// recordVersion changes only for a format that older releases would misread.
const recordVersion = 1

type record struct {
	Version int      `json:"version"`
	Holders []Holder `json:"holders"`
}

// Store is a folder with the record of who holds the cards.
type Store struct {
	Dir string
	// ReadOnly is for any reader but the plugin.
	ReadOnly bool
}

// RootDir is root's [DefaultDir]. Any user can read it.
const RootDir = "/var/lib/caravan-holders"

// DefaultDir outlasts a reboot, as Nomad's allocations do.
func DefaultDir() string {
	if uid := os.Geteuid(); uid != 0 {
		return fmt.Sprintf("/var/tmp/caravan-holders-%d", uid)
	}
	return RootDir
}

func (s Store) path() string { return filepath.Join(s.Dir, "holders.json") }

// load returns nil only if there is no record that it can use.
func (s Store) load() ([]Holder, error) {
	data, err := os.ReadFile(s.path())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil && !s.ReadOnly {
		err = statefile.CheckOwner(s.Dir)
	}
	if err != nil {
		return nil, err
	}
	var r record
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, fmt.Errorf("read %s: %w", s.path(), err)
	}
	if r.Version != recordVersion {
		return nil, fmt.Errorf("read %s: not a record of version %d", s.path(), recordVersion)
	}
	return r.Holders, nil
}

func (s Store) save(holders []Holder) error {
	if s.ReadOnly {
		return nil
	}
	return statefile.Write(s.path(), record{recordVersion, holders})
}
