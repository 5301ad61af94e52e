package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestRunPassesArgumentsStreamsAndStatus(t *testing.T) {
	s := newSite(t)
	p := s.command("run", "job", "--", self, "play", "echo", "42", "$HOME; *", "", "--help")
	p.Stdin = strings.NewReader("input\x00\xff")
	assert.Equal(t, outcome{42, `["$HOME; *" "" "--help"]` + "\n", "input\x00\xff"}, p.run())
	assert.Empty(t, s.rdb.Keys(t.Context(), "*").Val())
}

func TestBusy(t *testing.T) {
	s := newSite(t)
	s.hold("job", leasehold.Label("nightly"))
	for _, wait := range []string{"--label=x", "--wait=0", "--wait=200ms"} {
		o := s.do("run", wait, "job", "--", self, "play", "echo", "0")
		o.requireOneLine(t, exitBusy, fmt.Sprintf("held by pid %d", os.Getpid()))
		assert.Contains(t, o.stderr, "nightly")
		assert.Empty(t, o.stdout)
	}
}

// The default lease's notice is longer than the reservation that a waiter starts on.
func TestWaitersRunInTurn(t *testing.T) {
	s := newSite(t)
	hold := s.hold("job")
	first := s.command("run", "--wait", "forever", "job", "--", self, "play", "listen", "it", "secret").start()
	s.awaitWaiters("job", 1)
	second := s.command("run", "--wait", "1h", "--label", "two", "job", "--", self, "play", "echo", "3").start()
	s.awaitWaiters("job", 2)
	assert.Empty(t, first.stdout.String())
	require.NoError(t, hold.Unlock())

	pid := first.pidOf("it")
	info := s.inspect("job")
	assert.Equal(t, first.Process.Pid, info.Holders[0].PID)
	assert.Equal(t, filepath.Base(self), info.Holders[0].Label)
	assert.Equal(t, "two", info.Waiters[0].Label)
	assert.Equal(t, outcome{stdout: fmt.Sprintf("it is %d\n", pid)}, first.finish(), "it waits silently without a terminal")
	assert.Equal(t, outcome{3, "[]\n", ""}, second.finish())
}

// outlast returns once the holder has had the lock for longer than lease.
func (s *site) outlast(name string, lease time.Duration) {
	eventually(s.t, "the first lease is over", func() bool {
		holders := s.inspect(name).Holders
		require.Len(s.t, holders, 1)
		require.LessOrEqual(s.t, holders[0].Remaining, lease)
		return holders[0].Age > lease*3/2
	})
}

func TestLeaseIsRenewed(t *testing.T) {
	s := newSite(t)
	p := s.command("run", "job", "--lease", "4s", "--", self, "play", "listen", "it").start()
	pid := p.pidOf("it")
	s.outlast("job", 4*time.Second)
	assert.Equal(t, outcome{stdout: fmt.Sprintf("it is %d\n", pid)}, p.finish())
	assert.Empty(t, s.inspect("job").Holders)
}

func TestMinHold(t *testing.T) {
	s := newSite(t)
	args := []string{"run", "--min-hold", "1h", "job", "--", self, "play", "echo", "0"}
	assert.Equal(t, outcome{stdout: "[]\n"}, s.do(args...))
	s.do(args...).requireOneLine(t, exitBusy, "finished, kept for")
}

func TestCommandNotFoundTakesNoLock(t *testing.T) {
	s := newSite(t)
	for _, name := range []string{"no-such-command", filepath.Join(t.TempDir(), "missing")} {
		s.do("run", "--min-hold", "1h", "job", "--", name).requireOneLine(t, exitNotFound, "cannot run")
	}
	assert.Empty(t, s.rdb.Keys(t.Context(), "*").Val())
}

func TestLossJustBeforeTheEndIsReported(t *testing.T) {
	s := newSite(t)
	o := s.do("run", "job", "--", binary, "--redis", s.addr, "unlock", "--force", "job")
	o.requireOneLine(t, exitLost, "no longer in Redis")
}
