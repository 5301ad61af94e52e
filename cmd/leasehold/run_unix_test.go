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

func TestCommandCannotRun(t *testing.T) {
	s := newSite(t)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "plain"), []byte("echo hi\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "text"), []byte("echo hi\n"), 0o700))
	for file, why := range map[string]string{"plain": "permission denied", "text": "exec format error", "": "is a directory"} {
		s.do("run", "job", "--", filepath.Join(dir, file)).requireOneLine(t, exitCannotRun, why)
	}
	assert.Empty(t, s.inspect("job").Holders)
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
			p := s.script(family, "--lease", "8s", "--redis", link.Addr()+"?protocol=2&disable_identity=true")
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
