package redisson

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// victimAddrs makes the test binary a Go service that is there to be killed.
const victimAddrs = "LEASEHOLD_VICTIM_ADDRS"

// holdUntilKilled takes locks, given as pairs of a kind and a name.
func holdUntilKilled(addrs, locks []string) {
	client, err := newClient(redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs}))
	for lock := range slices.Chunk(locks, 2) {
		if err == nil {
			_, _, err = taker(client, kind(lock[0]), lock[1])(context.Background(), 0, renewed)
		}
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("holding")
	_, _ = io.Copy(io.Discard, os.Stdin) // until the test is gone
}

// victim starts a process that holds and renews locks, and returns what kills it.
func (s *stage) victim(d side, locks ...string) (kill func()) {
	t := s.t
	t.Helper()
	if d == java {
		j, err := s.startJVM()
		require.NoError(t, err)
		t.Cleanup(j.kill)
		for lock := range slices.Chunk(locks, 2) {
			require.True(t, try(j.owner(t, kind(lock[0]), lock[1]), renewed))
		}
		return j.kill
	}
	cmd := exec.Command(os.Args[0], locks...)
	cmd.Env, cmd.Stderr = append(os.Environ(), victimAddrs+"="+strings.Join(s.addrs, " ")), os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	kill = func() {
		// Either fails if it has been killed already.
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "holding\n", line)
	return kill
}

func TestRedissonKilledHolder(t *testing.T) {
	needJava(t)
	for _, d := range []side{java, golang} {
		t.Run(d.String(), func(t *testing.T) {
			everywhere(t, func(t *testing.T, s *stage) { testKilledHolder(t, s, d) })
		})
	}
}

func testKilledHolder(t *testing.T, s *stage, d side) {
	beside := name()
	locks := []string{string(read), beside}
	var waiters []owner
	for _, c := range clashes {
		if n := name(); c.side == d {
			locks, waiters = append(locks, string(c.held), n), append(waiters, s.owner(d.other(), c.wanted, n))
		}
	}
	kill := s.victim(d, locks...)
	survivor := s.holder(d.other(), read, renewed, beside)
	throughout(lease+time.Second, func() {
		for _, w := range waiters {
			require.False(t, try(w, long))
		}
	})

	var results []func() bool
	for _, w := range waiters {
		results = append(results, w.start(patience, long))
	}
	kill()
	killed := time.Now()
	for _, got := range results {
		require.True(t, got())
	}

	// A reader of the other side lives on, and its renewals keep no dead one alive.
	throughout(time.Until(killed.Add(lease+2*time.Second)), func() {
		require.False(t, try(s.owner(golang, write, beside), long))
	})
	survivor.unlock()
	if d == golang && s.version == oldest {
		// 3.x renews every reader's timeout key, and a Java writer goes by those.
		require.True(t, s.owner(java, write, beside).start(patience, long)())
		return
	}
	require.False(t, s.exists(beside))
}
