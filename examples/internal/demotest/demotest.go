// Package demotest runs an example program from its tests, as a process of its own.
package demotest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

const asProgram = "LEASEHOLD_EXAMPLE_AS_PROGRAM"

// Main is the example's TestMain. In a process that [Run] started it runs main.
func Main(m *testing.M, main func()) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

// Run runs the example, on the embedded server if url is empty, and returns what
// it printed. The error holds its standard error.
func Run(t *testing.T, url string, args ...string) (string, error) {
	program, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "REDIS_URL="+url)
	cmd.Stderr, cmd.WaitDelay = &stderr, 10*time.Second
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, &stderr)
	}
	return string(out), err
}

// OnEach runs the example on the embedded server and on a real one, and has
// check judge what it printed. The example must leave no key for good.
func OnEach(t *testing.T, check func(t *testing.T, out string), args ...string) {
	run := func(t *testing.T, url string) {
		out, err := Run(t, url, args...)
		require.NoError(t, err, out)
		t.Log("\n" + out)
		check(t, out)
	}
	t.Run("embedded", func(t *testing.T) {
		t.Parallel()
		run(t, "")
	})
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		server := testredis.New(t)
		run(t, server.URL())

		rdb := server.Client()
		require.Contains(t, rdb.Info(t.Context(), "commandstats").Val(), "cmdstat_eval", "it did not use REDIS_URL")
		keys, err := rdb.Keys(t.Context(), "*").Result()
		require.NoError(t, err)
		for _, key := range keys {
			require.Regexp(t, "^leasehold-example:", key)
			require.NotEqual(t, time.Duration(-1), rdb.TTL(t.Context(), key).Val(), "%s never expires", key)
		}
	})
}

// Numbers requires out to match pattern, and returns its groups as numbers.
func Numbers(t *testing.T, out, pattern string) []int64 {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(out)
	require.NotNil(t, match, "no match for %s", pattern)
	numbers := make([]int64, len(match)-1)
	for i, group := range match[1:] {
		_, err := fmt.Sscan(group, &numbers[i])
		require.NoError(t, err)
	}
	return numbers
}
