package device

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl"

	"github.com/nomad-caravan/caravan/internal/nomadplugin"
)

const (
	defaultAgentConfig = "/etc/nomad.d"
	pluginFile         = "nomad-device-caravan"
	rivalFile          = "nomad-device-nvidia"
)

// configSource is where the command line finds the config that Nomad would give the plugin.
type configSource struct {
	paths   []string
	library string
}

// origin is what the agent's files said besides.
type origin struct {
	file     string
	problems []problem
}

func (s configSource) load() (config, origin, error) {
	var from origin
	files, err := s.files()
	var tree map[string]any
	for _, file := range files {
		blocks, readErr := pluginBlocks(file)
		err = errors.Join(err, readErr)
		for _, block := range blocks {
			switch block.Label {
			case pluginFile:
				// As in Nomad, a later file's config replaces the earlier unless it is empty.
				if len(block.Config) > 0 || from.file == "" || from.file == file {
					tree, from.file = block.Config, file
				}
			case rivalFile:
				from.problems = append(from.problems, problem{file + " also configures " + rivalFile + ", which offers the same cards", "remove its block, and its file from the plugin folder"})
			}
		}
	}
	switch {
	case err != nil && s.paths != nil:
		return config{}, from, err
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		from.problems = append(from.problems, problem{err.Error(), "run this as the agent's user, or name its config with --config"})
	case len(files) > 0 && from.file == "":
		from.problems = append(from.problems, problem{fmt.Sprintf("the agent's config has no plugin %q block", pluginFile), "add one, even if empty: Nomad 1.10 and later load no plugin without"})
	}
	c, err := nomadplugin.DecodeTree[config](tree)
	if err == nil {
		err = c.validate()
	}
	if err != nil {
		return config{}, from, fmt.Errorf("%s: plugin %q: %w", from.file, pluginFile, err)
	}
	c.Library = cmp.Or(s.library, c.Library)
	return c, from, nil
}

// files lists the files that the agent would read, in its order.
func (s configSource) files() (files []string, err error) {
	paths := s.paths
	if paths == nil {
		paths = []string{defaultAgentConfig}
	}
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			files = append(files, path)
			continue
		}
		entries, err := os.ReadDir(path)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if name := entry.Name(); !entry.IsDir() && slices.Contains([]string{".hcl", ".json"}, filepath.Ext(name)) && !strings.HasPrefix(name, ".#") {
				files = append(files, filepath.Join(path, name))
			}
		}
	}
	return files, nil
}

type pluginBlock struct {
	Label  string         `hcl:",key"`
	Config map[string]any `hcl:"config"`
}

// pluginBlocks uses HCL 1, as the agent does. HCL 2 refuses its quoted keys.
func pluginBlocks(file string) ([]pluginBlock, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var agent struct {
		Plugins []pluginBlock `hcl:"plugin"`
	}
	if err := hcl.Unmarshal(data, &agent); err != nil {
		return nil, fmt.Errorf("read %s: %w", file, err)
	}
	return agent.Plugins, nil
}
