// Package install puts Caravan's plugins where a Nomad agent loads them.
package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
)

// agentConfig is all that goes to standard output, so that it can be sent to a file.
const agentConfig = `plugin_dir = %q

plugin %q {
  config {
    # These cards are offered by the GiB, and the rest whole. "*" is all of them.
    shared_gpu_ids = []
  }
}

plugin %q {
  config {
    # Host folders that tasks may read, such as "/srv/models".
    allow_paths = []
  }
}
`

// Commands returns `caravan install`.
func Commands() []*cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:   "install --plugin-dir DIR",
		Short: "Write Caravan's two plugins into a Nomad agent's plugin folder",
		Long: `Write Caravan's two plugins into a Nomad agent's plugin folder, and print the
agent's config for them. It is safe to run while Nomad and its tasks are running.`,
		Example: "  sudo caravan install --plugin-dir /opt/nomad/plugins | sudo tee /etc/nomad.d/caravan.hcl",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return run(cmd, dir) },
	}
	cmd.Flags().StringVar(&dir, "plugin-dir", "", "the agent's plugin_dir (required)")
	return []*cobra.Command{cmd}
}

func run(cmd *cobra.Command, dir string) error {
	if dir == "" {
		return errors.New("--plugin-dir is required: give the plugin_dir of the Nomad agent, such as /opt/nomad/plugins")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("--plugin-dir: %w", err)
	}
	if err := Copy(self, dir, DevicePlugin, DriverPlugin); err != nil {
		return err
	}
	cmd.PrintErrf("Wrote %s and %s in %s.\nAdd this to the agent's config, then restart the agent:\n\n", DevicePlugin, DriverPlugin, dir)
	_, err = fmt.Fprintf(cmd.OutOrStdout(), agentConfig, dir, DevicePlugin, DriverPlugin)
	return err
}
