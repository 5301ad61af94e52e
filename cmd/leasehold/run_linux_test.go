package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestLossReachesOrphansInOtherSessions(t *testing.T) {
	s := newSite(t)
	p := s.script("(setsid listen orphan &); exec cat", "--lease", "3s")
	orphan := p.pidOf("orphan")
	assert.Zero(t, s.do("unlock", "--force", "job").status)
	p.wait().requireOneLine(t, exitLost, "stopped")
	assert.False(t, alive(orphan))
}

func TestGroupSignalReachesACommandThatLeftTheGroup(t *testing.T) {
	p := newSite(t).script("exec setsid listen it")
	p.pidOf("it")
	kill(t, -p.Process.Pid, syscall.SIGTERM)
	p.await("it got terminated")
	assert.Zero(t, p.finish().status)
}

func TestNothingOutlivesAKilledGuard(t *testing.T) {
	s := newSite(t)
	p := s.script(family)
	it, child := p.pidOf("it"), p.pidOf("child")
	guard := processes()[it]
	require.Equal(t, p.Process.Pid, processes()[guard])
	kill(t, guard, syscall.SIGKILL)
	assert.Equal(t, 128+9, p.wait().status)
	assert.False(t, alive(it) || alive(child))
	assert.Empty(t, s.inspect("job").Holders)
}

// The group's signal has reached all but leasehold and the guard, as when those wait for a core.
func TestChildrenEndEvenIfTheGuardHearsOfTheSignalLate(t *testing.T) {
	s := newSite(t)
	p := s.script("trap 'exit 3' TERM; listen child & wait")
	child := p.pidOf("child")
	parents := processes()
	command := parents[child]
	for pid, parent := range parents {
		if parent == parents[command] && pid != command {
			kill(t, pid, syscall.SIGTERM)
		}
	}
	kill(t, command, syscall.SIGTERM)
	eventually(t, "it is released", func() bool { return len(s.inspect("job").Holders) == 0 })
	assert.False(t, alive(child))
	assert.Equal(t, 3, p.finish().status)
}

// It picks among leasehold's own processes as pkill -f would among all.
func TestKillingAllThatIsNamedLeaseholdEndsTheJob(t *testing.T) {
	s := newSite(t)
	p := s.script("cat <&9 >/dev/null & echo child is $!; echo it is $$; exec cat")
	it, child := p.pidOf("it"), p.pidOf("child")
	var named []int
	for pid, parent := range processes() {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		if (pid == p.Process.Pid || parent == p.Process.Pid) && strings.Contains(string(name)+string(line), "leasehold") {
			named = append(named, pid)
		}
	}
	require.Contains(t, named, p.Process.Pid)
	for _, sig := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} { // so that none can act on another's death
		for _, pid := range named {
			kill(t, pid, sig)
		}
	}
	eventually(t, "they are gone", func() bool { return !alive(it) && !alive(child) })
	p.wait()
}

// terminal starts bash on a new pseudo-terminal, which is its input and its stdout.
// In what is typed, $RUN is "leasehold run job", and $SELF the test binary.
func (s *site) terminal(args ...string) *process {
	t := s.t
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = master.Close() })
	raw, err := master.SyscallConn()
	require.NoError(t, err)
	var unlocked, number uint32
	require.NoError(t, raw.Control(func(fd uintptr) {
		_, _, unlock := syscall.Syscall(syscall.SYS_IOCTL, fd, syscall.TIOCSPTLCK, uintptr(unsafe.Pointer(&unlocked)))
		_, _, get := syscall.Syscall(syscall.SYS_IOCTL, fd, syscall.TIOCGPTN, uintptr(unsafe.Pointer(&number)))
		require.Zero(t, unlock|get)
	}))
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	defer tty.Close()

	p := command(t, "bash", append([]string{"--norc", "--noediting"}, args...)...)
	if p.Err != nil {
		t.Skip(p.Err)
	}
	p.Env = append(p.Env, "RUN="+binary+" --redis "+s.addr+" run job", "SELF="+self, "HISTFILE=", "PS1=> ", "LC_ALL=C")
	p.Stdin, p.Stdout, p.Stderr, p.input = tty, tty, tty, master
	p.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, p.Start())
	go func() { _, _ = io.Copy(&p.stdout, master) }()
	return p
}

func (p *process) press(keys string) {
	_, err := p.input.WriteString(keys)
	require.NoError(p.t, err)
}

func TestTerminalSaysWhomItWaitsFor(t *testing.T) {
	s := newSite(t)
	hold := s.hold("job", leasehold.Label("nightly\x1b[2J"))
	p := s.terminal("-c", `$RUN --wait 1h -- sh -c 'read x; echo "read $x"'`)
	p.await(fmt.Sprintf(`leasehold: waiting for "job", held by pid %d`, os.Getpid()))
	p.await(`"nightly\x1b[2J"`)
	require.NoError(t, hold.Unlock())
	p.press("hello\n")
	p.await("read hello")
	assert.Zero(t, p.wait().status)
}

func TestCtrlCIsDeliveredOnce(t *testing.T) {
	s := newSite(t)
	p := s.terminal("-c", `exec $RUN -- "$SELF" play listen it`)
	p.pidOf("it")
	p.press("\x03")
	p.await("it got interrupt")
	kill(t, p.Process.Pid, syscall.SIGHUP)
	p.await("it got hangup")
	p.press("\x04")
	o := p.wait()
	assert.Zero(t, o.status)
	assert.Equal(t, 1, strings.Count(o.stdout, "got interrupt"))
}

func TestCtrlCEndsTheCallingScript(t *testing.T) {
	for _, prompt := range []string{"ready", "waiting for"} {
		t.Run(prompt, func(t *testing.T) {
			s := newSite(t)
			if prompt != "ready" {
				s.hold("job")
			}
			p := s.terminal("-c", `$RUN --wait 1h -- cat; exit 9`)
			p.press("ready\n")
			if p.await(prompt); prompt == "ready" {
				p.await("ready\r\nready") // the terminal's echo, then cat's
			}
			p.press("\x03")
			p.wait()
			assert.Equal(t, syscall.SIGINT, p.ProcessState.Sys().(syscall.WaitStatus).Signal())
			info := s.inspect("job")
			assert.Empty(t, info.Waiters)
			assert.Equal(t, prompt == "ready", len(info.Holders) == 0)
		})
	}
}

func TestJobControlAndPipelines(t *testing.T) {
	p := newSite(t).terminal("-i")
	p.press(`$RUN -- sh -c 'echo "sh i""s $$"; read x; echo "read $x"; exit 7'` + "\n")
	stat := fmt.Sprintf("/proc/%d/stat", p.pidOf("sh"))
	p.press("\x1a")
	p.await("Stopped")
	eventually(t, "the command has stopped reading", func() bool {
		text, _ := os.ReadFile(stat)
		return strings.Contains(string(text), ") T ")
	})
	p.press("fg; echo status $?\nhello\n")
	p.await("read hello")
	p.await("status 7")

	// A pager reads the terminal while the command runs.
	p.press(`$RUN -- yes | (read y; echo pa""ging; read x </dev/tty; echo "paged $x"); echo status ${PIPESTATUS[0]}` + "\n")
	p.await("paging")
	p.press("q\n")
	p.await("paged q")
	p.await("status 141")
	p.press("exit\n")
	assert.Zero(t, p.wait().status)
}
