package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestCheckFollowsEveryLink(t *testing.T) {
	root := t.TempDir()
	err := errors.Join(os.Mkdir(root+"/in", 0o755), os.Mkdir(root+"/in-name-only", 0o755))
	for link, target := range map[string]string{
		"alias": "in", "in/within": "file", "in/up": "..", "in/dangling": "/nowhere/file", "in/chain": "dangling", "in/loop": "loop",
	} {
		err = errors.Join(err, os.Symlink(target, filepath.Join(root, link)))
	}
	if err != nil {
		t.Fatal(err)
	}
	for path, allowed := range map[string]bool{
		"in/missing/file": true, "alias/file": true, "in/within": true, "in/up/in/file": true, "in/loop": true,
		"in-name-only/file": false, "in/up/file": false, "in/dangling": false, "in/chain/below": false, "in/../file": false,
	} {
		if err := (Folders{root + "/alias"}).Check(Absolute(root, path)); (err == nil) != allowed {
			t.Errorf("%s: got %v, want allowed to be %v", path, err, allowed)
		}
	}
}

func TestCompilerGetsItsToolchainAndNotItsNeighbours(t *testing.T) {
	home := t.TempDir()
	var err error
	for _, dir := range []string{"bin", "libexec", "x86_64-conda-linux-gnu", "documents"} {
		err = errors.Join(err, os.Mkdir(filepath.Join(home, dir), 0o755))
	}
	if err := errors.Join(err, os.WriteFile(home+"/bin/c++", nil, 0o755)); err != nil {
		t.Fatal(err)
	}
	got := Compiler(home + "/bin/c++")
	for dir, want := range map[string]bool{"bin": true, "libexec": true, "x86_64-conda-linux-gnu": true, "documents": false, "": false} {
		if slices.Contains(got, Grant{Path: filepath.Join(home, dir), Access: Read}) != want {
			t.Errorf("got %v, want granting %q to be %v", got, dir, want)
		}
	}
}
