package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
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
	for _, flag := range []string{"--label=x", "--fenced", "--exclusive", "--redisson"} {
		t.Run(flag, func(t *testing.T) {
			s := newSite(t)
			args := []string{"run", flag, "--min-hold", "1h", "job", "--", self, "play", "echo", "0"}
			assert.Equal(t, outcome{stdout: "[]\n"}, s.do(args...))
			s.do(args...).requireOneLine(t, exitBusy, "finished, kept for")
		})
	}
}

func TestMinHoldOfASharedJobKeepsTheWriterOut(t *testing.T) {
	s := newSite(t)
	assert.Equal(t, outcome{stdout: "[]\n"}, s.do("run", "--shared", "--min-hold", "1h", "job", "--", self, "play", "echo", "0"))
	s.do("run", "--exclusive", "job", "--", self, "play", "echo", "0").requireOneLine(t, exitBusy, "finished, kept for")
}

func TestQuietRefusal(t *testing.T) {
	s := newSite(t)
	assert.Equal(t, outcome{stdout: "[]\n"}, s.try("--quiet", "--busy-status", "9"))
	s.hold("job")
	assert.Equal(t, outcome{}, s.try("--quiet", "--busy-status", "0"))
	assert.Equal(t, outcome{status: exitBusy}, s.try("--quiet", "--wait", "50ms"))
	s.try("--busy-status", "9").requireOneLine(t, 9, "is busy")

	// Only a busy lock is passed over in silence.
	link := faultlink.New(t, s.addr)
	link.Refuse()
	s.try("--quiet", "--busy-status", "0", "--redis", link.Addr()).requireOneLine(t, exitUnavailable, "unavailable")
}

// occupy starts a job that holds the lock "job" until it is finished.
func (s *site) occupy(flags ...string) *process {
	p := s.command(slices.Concat([]string{"run", "job"}, flags, []string{"--", self, "play", "listen", "it"})...).start()
	p.pidOf("it")
	return p
}

// try runs a job that ends at once, under the lock "job".
func (s *site) try(flags ...string) outcome {
	return s.do(slices.Concat([]string{"run", "job"}, flags, []string{"--", self, "play", "echo", "0"})...)
}

func TestSharedAndExclusive(t *testing.T) {
	s := newSite(t)
	first, second := s.occupy("--shared"), s.occupy("--shared")
	s.try("--exclusive").requireOneLine(t, exitBusy, "and 1 more")
	s.try().requireOneLine(t, exitInvalid, "give --shared or --exclusive")
	assert.Zero(t, first.finish().status)
	s.try("--exclusive").requireOneLine(t, exitBusy, "busy")
	assert.Zero(t, second.finish().status)

	writer := s.occupy("--exclusive")
	s.try("--shared").requireOneLine(t, exitBusy, "busy")
	s.try("--exclusive").requireOneLine(t, exitBusy, "busy")
	assert.Zero(t, writer.finish().status)

	s.hold("job")
	s.try("--shared").requireOneLine(t, exitInvalid, "the counterpart of --shared is --exclusive")
}

func TestPermits(t *testing.T) {
	s := newSite(t)
	two := s.occupy("--limit", "3", "--permits", "2")
	s.try("--limit", "3", "--permits", "2").requireOneLine(t, exitBusy, "busy")
	one := s.occupy("--limit", "3")
	s.try("--limit", "3").requireOneLine(t, exitBusy, "busy")
	assert.Zero(t, s.try("--limit", "4").status, "a request is measured against its own limit")
	assert.Zero(t, two.finish().status)
	assert.Zero(t, s.try("--limit", "3", "--permits", "2").status)
	assert.Zero(t, one.finish().status)
	assert.Empty(t, s.inspect("job").Holders)
}

func TestFencingTokenIsInTheEnvironment(t *testing.T) {
	s := newSite(t)
	token := func(flags ...string) string {
		p := s.command(slices.Concat([]string{"run", "job"}, flags, []string{"--", self, "play", "getenv", "LEASEHOLD_TOKEN"})...)
		p.Env = append(p.Env, "LEASEHOLD_TOKEN=7")
		return p.run().stdout
	}
	before := s.hold("job", leasehold.Fenced())
	require.NoError(t, before.Unlock())
	got, err := strconv.ParseInt(token("--fenced"), 10, 64)
	require.NoError(t, err)
	assert.Greater(t, got, before.Token())
	assert.Equal(t, "7", token(), "the token of an outer run stays")
	assert.Less(t, got, s.hold("job", leasehold.Fenced()).Token())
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
