// Package revision gives tests and benchmarks the library as it was at a commit.
package revision

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// Extract writes the files of a commit into dir. It reads them from the git
// clone that the working directory is in.
func Extract(ctx context.Context, commit, dir string) error {
	// In a subdirectory, git would archive only that subdirectory.
	top, err := git(ctx, "rev-parse", "--show-toplevel")
	if err != nil {
		return err
	}
	archive, err := git(ctx, "-C", strings.TrimSpace(string(top)), "archive", "--format=zip", "--end-of-options", commit)
	if err != nil {
		return err
	}
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return err
	}
	return os.CopyFS(dir, files)
}

func git(ctx context.Context, args ...string) ([]byte, error) {
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, "git", args...)
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("git %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(complaint.String()))
	}
	return out, nil
}
