package device

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/nomad-caravan/caravan/device/internal/holders"
	"github.com/nomad-caravan/caravan/device/internal/monitor"
	"github.com/nomad-caravan/caravan/internal/nvml"
	"github.com/nomad-caravan/caravan/internal/reservation"
)

func devicesCommand() *cobra.Command {
	var (
		source configSource
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "Show what the device plugin sees here, or why it sees nothing",
		Long: `Show what the device plugin sees on this machine, or why it sees nothing.

It reads the plugin's block from the Nomad agent's config. Run it as the agent's
user, to have the same permissions and see the same faults. It fails if no device
is on offer.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := survey(cmd.Context(), source)
			if err != nil {
				return err
			}
			write := r.writeText
			if asJSON {
				write = r.writeJSON
			}
			if err := write(cmd.OutOrStdout()); err != nil || len(r.Devices) > 0 {
				return err
			}
			return errors.New("no device is on offer")
		},
	}
	source.paths.AddTo(cmd.PersistentFlags())
	cmd.Flags().StringVar(&source.library, "nvml-library", "", "`path` of the NVML to load, in place of the config's")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print every attribute and reading, as JSON")
	cmd.AddCommand(clearCommand(&source))
	return cmd
}

func clearCommand(source *configSource) *cobra.Command {
	return &cobra.Command{
		Use:   "clear UUID",
		Short: "Forgive a card's faults, after a reset that the plugin could not see",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var id gpuID
			c, _, err := source.load()
			if err := errors.Join(err, id.UnmarshalText([]byte(args[0]))); err != nil {
				return err
			}
			store := c.readOnlyOptions().Store
			uuids, err := store.Recorded()
			i := slices.IndexFunc(uuids, id.is)
			if i < 0 {
				return errors.Join(fmt.Errorf("%s has no fault on record in %s; cards that have: %v", id, store.Dir, uuids), err)
			}
			if err := store.Clear(uuids[i]); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Cleared. %s turns healthy at the plugin's next poll, unless the driver still reports a fault.\n", uuids[i])
			return nil
		},
	}
}

func (c config) readOnlyOptions() monitor.Options {
	options := c.monitorOptions(hclog.NewNullLogger())
	options.Store.ReadOnly = true
	// Most agents run as root, and most operators do not.
	if _, err := os.Stat(options.Store.Dir); err != nil && c.StateDir == "" {
		options.Store.Dir = monitor.RootDir
	}
	return options
}

func (c config) readOnlyHolders() *holders.Tracker {
	options := c.holderOptions(hclog.NewNullLogger())
	options.Store.ReadOnly = true
	if _, err := os.Stat(options.Store.Dir); err != nil && c.StateDir == "" {
		options.Store.Dir = holders.RootDir
	}
	return holders.New(options)
}

// A report is the output of `caravan devices`.
type report struct {
	// Config is the file that held the plugin's block, if any did.
	Config   string         `json:"config,omitempty"`
	Devices  []deviceReport `json:"devices"`
	Ignored  []string       `json:"ignored"`
	Problems []problem      `json:"problems"`
}

type deviceReport struct {
	UUID       string            `json:"uuid"`
	Model      string            `json:"model"`
	Group      string            `json:"group"`
	Shares     int               `json:"shares,omitempty"`
	BusID      string            `json:"bus_id,omitempty"`
	Healthy    bool              `json:"healthy"`
	Reason     string            `json:"reason,omitempty"`
	Attributes map[string]string `json:"attributes"`
	Readings   nvml.Sample       `json:"readings"`
}

// lookOnce stores nothing, so it can run beside the plugin.
func lookOnce(ctx context.Context, c config) (inventory, error) {
	if !c.Enabled {
		return takeInventory(c, &monitor.Snapshot{}), nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	m := monitor.New(c.readOnlyOptions())
	go m.Run(ctx)
	snapshot, err := m.Next(ctx, nil)
	if err != nil {
		return inventory{}, err
	}
	inv := takeInventory(c, snapshot)
	inv.addTasks(c.readOnlyHolders())
	return inv, nil
}

func survey(ctx context.Context, source configSource) (report, error) {
	c, origin, err := source.load()
	if err != nil {
		return report{}, err
	}
	inv, err := lookOnce(ctx, c)
	if err != nil {
		return report{}, err
	}
	r := report{
		Config:   origin.file,
		Devices:  []deviceReport{},
		Ignored:  append([]string{}, inv.ignored...),
		Problems: append([]problem{}, slices.Concat(inv.problems, inv.warnings, origin.problems)...),
	}
	for _, o := range inv.offers {
		deviceType, name := o.group()
		r.Devices = append(r.Devices, deviceReport{
			UUID: o.uuid, Model: o.model, Group: reservation.Vendor + "/" + deviceType + "/" + name, Shares: o.shares, BusID: o.card.BusID,
			Healthy: o.reason == "", Reason: o.reason, Attributes: o.attributes().strings(), Readings: o.sample,
		})
	}
	return r, nil
}

func (r report) writeJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

func (r report) writeText(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if r.Config != "" {
		fmt.Fprintf(table, "Config: %s\n\n", r.Config)
	} else {
		fmt.Fprint(table, "Config: the defaults (--config names the agent's)\n\n")
	}
	if len(r.Devices) > 0 {
		fmt.Fprintln(table, "UUID\tMODEL\tOFFERED AS\tMEMORY\tHEALTH")
	}
	for _, d := range r.Devices {
		offered, memory, health := reservation.Vendor+"/"+reservation.WholeType, notAvailable, "healthy"
		if d.Shares > 0 {
			offered = fmt.Sprintf("%d of %s/%s", d.Shares, reservation.Vendor, reservation.SharedType)
		}
		if m := d.Readings.Memory; m != nil {
			memory = fmt.Sprintf("%d / %d MiB", m.Used/nvml.MiB, m.Total/nvml.MiB)
		}
		if !d.Healthy {
			health = "unhealthy: " + d.Reason
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", d.UUID, d.Model, offered, memory, health)
	}
	for _, uuid := range r.Ignored {
		fmt.Fprintf(table, "Ignored: %s\n    Fix: to offer it, take it out of ignored_gpu_ids\n", uuid)
	}
	for _, p := range r.Problems {
		fmt.Fprintf(table, "Problem: %s\n    Fix: %s\n", p.Cause, p.Fix)
	}
	return table.Flush()
}
