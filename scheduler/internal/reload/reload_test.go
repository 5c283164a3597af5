package reload

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
)

func TestAFileIsLoadedOnceItHasSettledOrAtASignal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "file")
		write := func(text string) {
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		var loaded []string
		file := File{Name: "keys", Paths: []string{path}, Load: func(texts [][]byte) error {
			if string(texts[0]) == "bad" {
				return errors.New("line 1 is bad")
			}
			loaded = append(loaded, string(texts[0]))
			return nil
		}}
		var log bytes.Buffer
		registry, signals := prometheus.NewRegistry(), make(chan os.Signal)
		write("first")
		follower, err := New([]File{file}, registry, hclog.New(&hclog.LoggerOptions{Output: &log}))
		if err != nil {
			t.Fatal(err)
		}
		go follower.Run(t.Context(), signals)
		after := func(periods time.Duration, failing float64, want ...string) {
			t.Helper()
			time.Sleep(periods * period)
			synctest.Wait()
			if got := testutil.ToFloat64(follower.files[0].failing); got != failing || !slices.Equal(loaded, want) {
				t.Errorf("got failing %v and loaded %q, want %v and %q", got, loaded, failing, want)
			}
			loaded = nil
		}

		after(5, 0, "first")
		write("sec")
		after(1, 0)
		write("second")
		after(5, 0, "second")
		write("bad")
		after(5, 1)
		write("second")
		after(2, 0, "second")
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		after(5, 1)
		write("third")
		signals <- syscall.SIGHUP
		after(0, 0, "third")
		if text := log.String(); strings.Count(text, "line 1 is bad") != 1 || strings.Count(text, "no such file") != 1 {
			t.Errorf("want each failure once in:\n%s", text)
		}
	})
}
