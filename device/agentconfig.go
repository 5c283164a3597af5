package device

import (
	"cmp"
	"fmt"

	"github.com/nomad-caravan/caravan/internal/nomadconfig"
)

// configSource is where the command line finds the config that Nomad would give the plugin.
type configSource struct {
	paths   nomadconfig.Paths
	library string
}

// origin is what the agent's files said besides.
type origin struct {
	file     string
	problems []problem
}

func configIn(agent nomadconfig.Agent) (config, error) {
	return nomadconfig.Decode(agent.Plugins[nomadconfig.DevicePlugin], config.validate)
}

func (s configSource) load() (config, origin, error) {
	agent, err := s.paths.Read()
	if err != nil {
		return config{}, origin{}, err
	}
	from := origin{file: agent.Plugins[nomadconfig.DevicePlugin].File}
	if rival, ok := agent.Plugins[nomadconfig.NVIDIAPlugin]; ok {
		from.problems = append(from.problems, problem{rival.File + " also configures " + nomadconfig.NVIDIAPlugin + ", which offers the same cards", "remove its block, and its file from the plugin folder"})
	}
	switch {
	case agent.Unread != nil:
		from.problems = append(from.problems, problem{agent.Unread.Error(), "run this as the agent's user, or name its config with --config"})
	case len(agent.Files) > 0 && from.file == "":
		from.problems = append(from.problems, problem{fmt.Sprintf("the agent's config has no plugin %q block", nomadconfig.DevicePlugin), "add one, even if empty: Nomad 1.10 and later load no plugin without"})
	}
	c, err := configIn(agent)
	c.Library = cmp.Or(s.library, c.Library)
	return c, from, err
}
