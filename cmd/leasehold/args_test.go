package main

import (
	"debug/buildinfo"
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagsStandAnywhereBeforeTheCommand(t *testing.T) {
	for line, name := range map[string]string{
		"run --wait 5s job -- ls -l -- x":   "job",
		"run job --wait=5s -- ls -l -- x":   "job",
		"-wait 5s run job ls -l -- x":       "job",
		"run job --wait 5s ls -l -- x":      "job",
		"run --wait 5s -- -j -- ls -l -- x": "-j",
	} {
		o, err := parse(strings.Fields(line))
		require.NoError(t, err, line)
		assert.Equal(t, name, o.name, line)
		assert.Equal(t, "5s", o.wait.String(), line)
		assert.Equal(t, []string{"ls", "-l", "--", "x"}, o.command, line)
	}
}

func TestBadUsage(t *testing.T) {
	s := newSite(t)
	for line, why := range map[string]string{
		"":                                   "say run, status, unlock or doctor",
		"doctor a":                           "takes no NAME",
		"doctor --wait 1s":                   "doctor has no flag --wait",
		"run a --busy-status 256 -- x":       "from 0 to 255",
		"run a --busy-status -1 -- x":        "from 0 to 255",
		"run a --shared --exclusive -- x":    "choose one",
		"run a --shared --limit 2 -- x":      "choose one",
		"run a --permits 2 -- x":             "needs --limit",
		"run a --limit 0 -- x":               "at least 1",
		"run a --limit 2 --permits 3 -- x":   "from 1 to --limit",
		"run a --limit 2 --permits 0 -- x":   "from 1 to --limit",
		"run a --limit 2 --min-hold 1s -- x": "does not go with --limit",
		"run a --fenced --shared -- x":       "single holder",
		"run a --fenced --limit 2 -- x":      "single holder",
		"run a --plain-key= -- x":            "--plain-key is empty",
		"run a --plain-key a --fenced -- x":  "--plain-key does not go",
		"run a --fenced --redisson -- x":     "--redisson does not go",
		"lock a":                             `"lock" is not run`,
		"run":                                "needs a lock's NAME",
		"run -- echo hi":                     "NAME before --",
		"run a":                              "needs a command",
		"run a --":                           "needs a command",
		"run a --wait 5 -- x":                "with its unit",
		"run a --wait -1s -- x":              "no sign",
		"run a --lease soon -- x":            `"soon"`,
		"run a --lease 0 -- x":               "at least 100ms",
		"run a --min-hold 1ms -- x":          "at least 10ms",
		"run a --json -- x":                  "run has no flag --json",
		"status --nope":                      "nope",
		"status a b":                         "only one NAME",
		"status a --starts-with b":           "not both",
		"status --prefix {}":                 "empty {}",
		"status --redis":                     "needs an argument",
		"status --redis=":                    "no server",
		"unlock a":                           "needs --force",
		"unlock --force":                     "needs a lock's NAME",
		"unlock --force --owner= a":          "--owner is empty",
		"status --\x1b[2J":                   `\x1b[2J`,
	} {
		s.do(strings.Fields(line)...).requireOneLine(t, exitUsage, why)
	}
	s.do("status", "").requireOneLine(t, exitUsage, "NAME is empty")
	assert.Empty(t, s.rdb.Keys(t.Context(), "*").Val())
}

func TestVersionNeedsNoServer(t *testing.T) {
	t.Parallel()
	info, err := buildinfo.ReadFile(binary)
	require.NoError(t, err)
	want := fmt.Sprintf("leasehold %s (%s, go-redis %s)\n", info.Main.Version, info.GoVersion, redis.Version())
	assert.Equal(t, outcome{stdout: want}, command(t, binary, "--version").run())
	assert.Equal(t, outcome{stdout: want}, command(t, binary, "run", "--version").run())
}

func TestHelp(t *testing.T) {
	s := newSite(t)
	for _, line := range []string{"--help", "-h", "help", "run --help", "unlock a -h"} {
		p := s.command(strings.Fields(line)...)
		p.Env = append(p.Env, "REDIS_URL=redis://:hunter2@"+s.addr)
		assert.Equal(t, outcome{stdout: help}, p.run(), line)
	}
	new(options).flags().VisitAll(func(f *flag.Flag) { assert.Contains(t, help, "\n  --"+f.Name+" ") })
	_, examples, _ := strings.Cut(help, "Examples:")
	lines := strings.Split(examples, "\n  leasehold ")[1:]
	require.NotEmpty(t, lines)
	for _, example := range lines {
		line, _, _ := strings.Cut(example, "\n")
		_, err := parse(strings.Fields(line))
		assert.NoError(t, err, line)
	}
}
