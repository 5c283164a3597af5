package monitor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/nomad-caravan/caravan/device/internal/statefile"
	"github.com/nomad-caravan/caravan/internal/nvml"
	"github.com/nomad-caravan/caravan/internal/nvml/health"
)

// recordVersion changes only for a format that older releases would misread.
const recordVersion = 1

// A record keeps an unhealthy card's faults through a restart of the plugin.
type record struct {
	Version int    `json:"version"`
	BootID  string `json:"boot_id"`
	// Index and Card name a card that can no longer name itself.
	Index  int          `json:"index"`
	Card   nvml.Info    `json:"card"`
	Health health.State `json:"health"`
}

// Store is a folder with a record for each unhealthy card, and none for others.
type Store struct {
	Dir string
	// ReadOnly is for any reader but the plugin.
	ReadOnly bool
}

// RootDir is root's [DefaultDir]. Any user can read it.
const RootDir = "/run/caravan-faults"

// DefaultDir needs neither a home nor a login session, which a service may lack.
func DefaultDir() string {
	if uid := os.Geteuid(); uid != 0 {
		return fmt.Sprintf("/var/tmp/caravan-faults-%d", uid)
	}
	return RootDir
}

func (s Store) path(uuid string) string { return filepath.Join(s.Dir, url.PathEscape(uuid)+".json") }

func bootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id)), err
}

// load returns the records of this boot that it can read.
func (s Store) load() ([]record, error) {
	if err := statefile.CheckOwner(s.Dir); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil && !s.ReadOnly {
		return nil, err
	}
	boot, err := bootID()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(s.Dir)
	var records []record
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".json" {
			continue
		}
		r, readErr := readRecord(filepath.Join(s.Dir, entry.Name()))
		if err = errors.Join(err, readErr); readErr == nil && r.BootID == boot {
			records = append(records, r)
		}
	}
	return records, err
}

func readRecord(path string) (r record, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return r, fmt.Errorf("read %s: %w", path, err)
	}
	if r.Version != recordVersion || r.Card.UUID == "" {
		return r, fmt.Errorf("read %s: not a fault record of version %d", path, recordVersion)
	}
	return r, nil
}

func (s Store) save(r record) (err error) {
	r.Version = recordVersion
	if r.BootID, err = bootID(); err != nil {
		return err
	}
	return statefile.Write(s.path(r.Card.UUID), r)
}

// Recorded lists the cards that have a record.
func (s Store) Recorded() ([]string, error) {
	records, err := s.load()
	var uuids []string
	for _, r := range records {
		uuids = append(uuids, r.Card.UUID)
	}
	return uuids, err
}

// Clear removes a card's record. A running plugin then forgives its faults.
func (s Store) Clear(uuid string) error { return os.Remove(s.path(uuid)) }

// touch also keeps cleaners of temporary folders away from a record.
func (s Store) touch(uuid string) error { return os.Chtimes(s.path(uuid), time.Now(), time.Now()) }
