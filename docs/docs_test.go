package docs

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// repositoryFiles returns the text of every file with that extension, by path.
func repositoryFiles(t *testing.T, ext string) map[string]string {
	t.Helper()
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ext {
			return err
		}
		text, err := os.ReadFile(path)
		files[path] = strings.ReplaceAll(string(text), "\r\n", "\n")
		return err
	}))
	require.NotEmpty(t, files)
	return files
}

// It is not parallel, since the compiler would upset the other tests' leases.
func TestCodeInDocsCompiles(t *testing.T) {
	squeeze := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	var sources []string
	for _, code := range repositoryFiles(t, ".go") {
		sources = append(sources, squeeze(code))
	}
	blocks, whole := regexp.MustCompile("(?s)```go\n(.*?)```"), 0
	for page, text := range repositoryFiles(t, ".md") {
		for _, block := range blocks.FindAllStringSubmatch(text, -1) {
			code := block[1]
			if !strings.HasPrefix(code, "package ") {
				quoted := slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, squeeze(code)) })
				assert.True(t, quoted, "%s has code that is in no Go file:\n%s", page, code)
				continue
			}
			whole++
			file := filepath.Join(t.TempDir(), fmt.Sprintf("block%d.go", whole))
			require.NoError(t, os.WriteFile(file, []byte(code), 0o600))
			out, err := exec.CommandContext(t.Context(), "go", "build", "-o", os.DevNull, file).CombinedOutput()
			assert.NoError(t, err, "%s:\n%s", page, out)
		}
	}
	assert.Positive(t, whole)
}

func TestLinksInDocsLeadSomewhere(t *testing.T) {
	t.Parallel()
	links := regexp.MustCompile(`\]\(([^)#:\s]+)(#[^)]*)?\)`)
	code := regexp.MustCompile("(?s)```.*?```|`[^`\n]*`")
	for page, text := range repositoryFiles(t, ".md") {
		for _, link := range links.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link[1]))
			assert.NoError(t, err, page)
		}
	}
}
