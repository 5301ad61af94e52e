//go:build unix

package main

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
)

// script runs a shell script under the lock "job", in a process group of its own.
// In the script, "listen NAME" is a process that survives signals and reports them.
func (s *site) script(text string, flags ...string) *process {
	text = "exec 9<&0; " + strings.ReplaceAll(text, "listen ", `"$0" <&9 play listen `)
	p := s.command(append(append([]string{"run", "job"}, flags...), "--", "sh", "-c", text, self)...)
	p.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return p.start()
}

func alive(pid int) bool {
	_, ok := processes()[pid]
	return ok
}

func kill(t *testing.T, pid int, sig syscall.Signal) {
	t.Helper()
	require.NoError(t, syscall.Kill(pid, sig))
}

// writeScript has a shell write the file. Were it open here, a parallel test's
// fork could keep it open, and the system would refuse to run it.
func writeScript(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "script")
	p := command(t, "sh", "-c", `cat >"$0" && chmod 700 "$0"`, path)
	p.Stdin = strings.NewReader(text)
	require.Equal(t, outcome{}, p.run())
	return path
}

func TestAJobThatNeverStartsLeavesNoLock(t *testing.T) {
	s := newSite(t)
	plain := writeScript(t, "echo hi\n")
	require.NoError(t, os.Chmod(plain, 0o600))
	for path, why := range map[string]string{
		plain:       "permission denied",
		t.TempDir(): "is a directory",
		writeScript(t, "#!/bin/sh\r\necho hi\r\n"):         "CRLF",
		writeScript(t, "#!/bin/sh -e\r\necho hi\r\n"):      "CRLF",
		writeScript(t, "#!/usr/bin/env sh\r\necho hi\r\n"): "CRLF",
		writeScript(t, "#!/no/such/shell\n"):               `interpreter "/no/such/shell"`,
		writeScript(t, "#!/usr/bin/env no-such-shell\n"):   `interpreter "no-such-shell"`,
		// Only the system finds this one out, once the lock is held.
		writeScript(t, "\x7fELF\x00\x00\n"): "exec format error",
	} {
		s.do("run", "--min-hold", "1h", "job", "--", path).requireOneLine(t, exitCannotRun, why)
		require.Empty(t, s.inspect("job").Holders, why)
	}
}

func TestScriptsRun(t *testing.T) {
	s := newSite(t)
	for _, head := range []string{"", "#!/bin/sh\n", "#! /bin/sh -e\n", "#!/usr/bin/env sh\n"} {
		path := writeScript(t, head+`echo "$0|$1|$2"; exit 4`)
		assert.Equal(t, outcome{4, path + "|-a b|c\n", ""}, s.do("run", "job", "--", path, "-a b", "c"), head)
	}
}

// behind returns a link to the site, and a match for the nth request about the lock "job".
func (s *site) behind(n int) (*faultlink.Link, faultlink.Match) {
	require.NoError(s.t, s.hold("loads the script").Unlock())
	return faultlink.New(s.t, s.addr), func(request []byte) bool {
		if !faultlink.Contains("{job}")(request) {
			return false
		}
		n--
		return n == 0
	}
}

func await(t *testing.T, event <-chan struct{}) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(patience):
		t.Fatal("the request never came")
	}
}

// The answer that grants the lock never arrives, so the job cannot have started.
func TestMinHoldIsNotKeptForARunThatEndsBeforeItsJobStarts(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(sig.String(), func(t *testing.T) {
			s := newSite(t)
			link, take := s.behind(1)
			grant := link.HoldReply(take)
			p := s.script("echo ran", "--min-hold", "1h", "--lease", "1m", "--redis", link.Addr())
			await(t, grant.Answered())
			link.Silence(faultlink.Both)
			kill(t, p.Process.Pid, sig)
			assert.Empty(t, p.wait().stdout)
			holders := s.inspect("job").Holders
			require.Len(t, holders, 1)
			assert.LessOrEqual(t, holders[0].Remaining, time.Minute)
		})
	}
}

func TestMinHoldThroughAnOutageAtTheStart(t *testing.T) {
	for _, outage := range []string{"ends", "lasts"} {
		t.Run(outage, func(t *testing.T) {
			s := newSite(t)
			link, reentry := s.behind(2)
			request := link.HoldRequest(reentry)
			p := s.occupy("--min-hold", "1h", "--lease", "5m", "--redis", link.Addr())
			await(t, request.Fired())
			if outage == "lasts" {
				link.Silence(faultlink.Both)
				p.finish().requireOneLine(t, 0, "--min-hold may not be in force")
				assert.Len(t, s.inspect("job").Holders, 1)
				return
			}
			eventually(t, "the minimum is in force", func() bool { return s.inspect("job").Holders[0].Remaining > 50*time.Minute })
			assert.Empty(t, p.finish().stderr)
			assert.True(t, s.inspect("job").Holders[0].Kept)
		})
	}
}

func TestMinHoldOutlastsACrashOnceTheJobHasStarted(t *testing.T) {
	s := newSite(t)
	p := s.occupy("--min-hold", "1h")
	eventually(t, "the minimum is in force", func() bool {
		holder := s.inspect("job").Holders[0]
		return holder.Remaining > 50*time.Minute && holder.Depth == 1
	})
	kill(t, p.Process.Pid, syscall.SIGKILL)
	p.wait()
	assert.Greater(t, s.inspect("job").Holders[0].Remaining, 50*time.Minute)
}

func TestCommandInheritsDescriptorsAndIgnoredSignals(t *testing.T) {
	s := newSite(t)
	p := command(t, "sh", "-c", `trap '' HUP; exec "$@" 3>&1 4>&1`, "sh", binary, "--redis", s.addr, "run", "job", "--",
		"sh", "-c", `kill -HUP $$; echo "$0" >&3; echo "$X" >&4`, "\xff")
	p.Env = append(p.Env, "X=\xfe")
	assert.Equal(t, outcome{stdout: "\xff\n\xfe\n"}, p.run())
}

func TestDeathBySignal(t *testing.T) {
	s := newSite(t)
	assert.Equal(t, outcome{status: 128 + 9}, s.script("kill -9 $$").wait())
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1} {
		p := s.script("echo ready; exec cat")
		p.await("ready")
		kill(t, p.Process.Pid, sig)
		assert.Equal(t, outcome{status: 128 + int(sig), stdout: "ready\n"}, p.wait())
		assert.Empty(t, s.inspect("job").Holders)
	}
}

func TestSignalsAreDeliveredOnce(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT} {
		for to, sign := range map[string]int{"process": 1, "group": -1} {
			t.Run(sig.String()+" to the "+to, func(t *testing.T) {
				p := newSite(t).script("exec listen it")
				p.pidOf("it")
				kill(t, sign*p.Process.Pid, sig)
				p.await("it got " + sig.String())
				// This one is always passed on, and gives a copy the time to show.
				kill(t, p.Process.Pid, syscall.SIGHUP)
				p.await("it got hangup")
				o := p.finish()
				assert.Equal(t, 1, strings.Count(o.stdout, "got "+sig.String()), o.stdout)
				assert.Zero(t, o.status, o.stderr)
			})
		}
	}
}

// While leasehold does not run, its signals pile up, and the lower number comes first.
func TestAGroupSignalIsDeliveredOnceAfterAnother(t *testing.T) {
	p := newSite(t).script("exec listen it")
	p.pidOf("it")
	kill(t, p.Process.Pid, syscall.SIGSTOP)
	kill(t, -p.Process.Pid, syscall.SIGTERM)
	p.await("it got terminated")
	kill(t, p.Process.Pid, syscall.SIGHUP)
	kill(t, p.Process.Pid, syscall.SIGCONT)
	p.await("it got hangup")
	kill(t, p.Process.Pid, syscall.SIGINT)
	p.await("it got interrupt")
	o := p.finish()
	assert.Equal(t, 1, strings.Count(o.stdout, "got terminated"), o.stdout)
}

func TestSignalEndsTheWait(t *testing.T) {
	s := newSite(t)
	s.hold("job")
	p := s.script("echo ran", "--wait", "forever")
	s.awaitWaiters("job", 1)
	kill(t, p.Process.Pid, syscall.SIGTERM)
	assert.Equal(t, outcome{status: 128 + 15}, p.wait())
	assert.Empty(t, s.inspect("job").Waiters)
}

func TestRenewalGoesOnWhileASignalledCommandWindsDown(t *testing.T) {
	s := newSite(t)
	p := s.script("exec listen it", "--lease", "4s")
	p.pidOf("it")
	kill(t, p.Process.Pid, syscall.SIGTERM)
	p.await("it got terminated")
	s.outlast("job", 4*time.Second)
	assert.Zero(t, p.finish().status)
	assert.Empty(t, s.inspect("job").Holders)
}

func TestChildrenOfASignalledCommandEndBeforeTheRelease(t *testing.T) {
	for to, sign := range map[string]int{"process": 1, "group": -1} {
		t.Run(to, func(t *testing.T) {
			if to == "group" && runtime.GOOS != "linux" {
				t.Skip("only Linux can trace a child whose parent has ended")
			}
			s := newSite(t)
			p := s.script("trap 'exit 3' TERM; listen child & wait")
			child := p.pidOf("child")
			kill(t, sign*p.Process.Pid, syscall.SIGTERM)
			_, _, err := s.locks.Mutex("job").TryLock(t.Context(), patience, time.Hour)
			require.NoError(t, err)
			assert.False(t, alive(child))
			o := p.wait()
			assert.Equal(t, 3, o.status)
			assert.Equal(t, 1, strings.Count(o.stdout, "child got terminated"))
		})
	}
}

func TestWhatAFinishedCommandLeavesRunningStays(t *testing.T) {
	s := newSite(t)
	p := s.script("listen daemon &")
	daemon := p.pidOf("daemon")
	eventually(t, "leasehold has ended", func() bool { return !alive(p.Process.Pid) })
	assert.True(t, alive(daemon))
	assert.Empty(t, s.inspect("job").Holders)
	assert.NotContains(t, p.finish().stdout, "got")
}

const family = "listen child & exec listen it"

func TestBrokenLockTerminatesThenKills(t *testing.T) {
	s := newSite(t)
	p := s.script(family, "--lease", "3s")
	it, child := p.pidOf("it"), p.pidOf("child")
	assert.Zero(t, s.do("unlock", "--force", "job").status)
	successor := s.hold("job")
	o := p.wait()
	o.requireOneLine(t, exitLost, "no longer in Redis; the command was stopped")
	assert.Equal(t, 1, strings.Count(o.stdout, "it got terminated"))
	assert.Equal(t, 1, strings.Count(o.stdout, "child got terminated"))
	assert.False(t, alive(it) || alive(child))
	assert.NoError(t, successor.Unlock())
}

func TestCommandEndsBeforeTheLeaseDoes(t *testing.T) {
	for _, cause := range []string{"silence", "suspension"} {
		t.Run(cause, func(t *testing.T) {
			s := newSite(t)
			link := faultlink.New(t, s.addr)
			p := s.script(family, "--lease", "8s", "--redis", link.Addr()+"?protocol=2")
			it, child := p.pidOf("it"), p.pidOf("child")
			// The slow way in renews the lease late in Redis, which is this test's margin on a busy machine.
			link.SetLatency(800 * time.Millisecond)
			eventually(t, "it has renewed", func() bool {
				holder := s.inspect("job").Holders[0]
				return holder.Age+holder.Remaining > 9*time.Second
			})
			if cause == "silence" {
				link.Silence(faultlink.Both)
			} else {
				kill(t, p.Process.Pid, syscall.SIGSTOP)
			}
			_, _, err := s.locks.Mutex("job").TryLock(t.Context(), patience, time.Hour)
			require.NoError(t, err)
			assert.False(t, alive(it) || alive(child))
			link.Resume()
			_ = p.Process.Signal(syscall.SIGCONT)
			o := p.wait()
			o.requireOneLine(t, exitLost, "the command was stopped")
			assert.Contains(t, o.stdout, "it got terminated")
			assert.Contains(t, o.stdout, "child got terminated")
		})
	}
}

func TestFailedReleaseKeepsTheCommandsStatus(t *testing.T) {
	s := newSite(t)
	link := faultlink.New(t, s.addr)
	p := s.script("listen it; exit 3", "--redis", link.Addr())
	p.pidOf("it")
	link.Silence(faultlink.Both)
	p.finish().requireOneLine(t, 3, "will lapse")
}

func TestNothingOutlivesAKilledLeasehold(t *testing.T) {
	s := newSite(t)
	p := s.script(family)
	it, child := p.pidOf("it"), p.pidOf("child")
	kill(t, p.Process.Pid, syscall.SIGKILL)
	eventually(t, "they are gone", func() bool { return !alive(it) && !alive(child) })
	assert.Len(t, s.inspect("job").Holders, 1, "the lock lapses only after them")
	p.wait()
}
