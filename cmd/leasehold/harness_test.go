package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
	"github.com/leasehold/leasehold/internal/syncbuf"
)

const patience, poll = 30 * time.Second, 10 * time.Millisecond

// binary is the built command, and self the test binary, which plays COMMAND.
var binary, self string

func TestMain(m *testing.M) {
	self, _ = os.Executable()
	if len(os.Args) > 2 && os.Args[1] == "play" {
		play(os.Args[2], os.Args[3:])
	}
	logging.Disable()
	// Under nohup every child would inherit an ignored SIGHUP. A handled one is not inherited.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	os.Exit(buildAndTest(m))
}

func buildAndTest(m *testing.M) int {
	dir, err := os.MkdirTemp("", "leasehold")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "leasehold.exe")
	if out, err := exec.Command("go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		fmt.Fprintf(os.Stderr, "%v\n%s", err, out)
		return 1
	}
	_ = flag.Set("test.parallel", "8") // most tests sleep on a lease
	return m.Run()
}

// play acts as a command, and exits.
func play(role string, args []string) {
	switch role {
	case "echo": // STATUS ARG...
		fmt.Printf("%q\n", args[1:])
		_, _ = io.Copy(os.Stderr, os.Stdin)
		status, _ := strconv.Atoi(args[0])
		syscall.Exit(status)
	case "getenv": // NAME
		fmt.Print(os.Getenv(args[0]))
	case "listen": // NAME: survives signals and reports them, until its input ends
		signals := make(chan os.Signal, 16)
		signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
		go func() {
			for sig := range signals {
				fmt.Printf("%s got %v\n", args[0], sig)
			}
		}()
		fmt.Printf("%s is %d\n", args[0], os.Getpid())
		_, _ = io.Copy(io.Discard, os.Stdin)
	}
	syscall.Exit(0)
}

// A site is a server, and a client beside the command under test.
type site struct {
	t     *testing.T
	addr  string
	rdb   *redis.Client
	locks *leasehold.Client
}

func newSite(t *testing.T) *site {
	t.Parallel()
	server, err := embedded.Start()
	require.NoError(t, err)
	t.Cleanup(server.Close)
	s := &site{t: t, addr: server.Addr(), rdb: redis.NewClient(&redis.Options{Addr: server.Addr()})}
	t.Cleanup(func() { _ = s.rdb.Close() })
	s.locks = clientOf(t, s.rdb)
	return s
}

func clientOf(t *testing.T, rdb redis.UniversalClient, opts ...leasehold.Option) *leasehold.Client {
	locks, err := leasehold.New(rdb, append(opts, leasehold.WithLogger(slog.New(slog.DiscardHandler)))...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = locks.Close() })
	return locks
}

func (s *site) hold(name string, opts ...leasehold.LockOption) *leasehold.Hold {
	_, hold, err := s.locks.Mutex(name, opts...).TryLock(s.t.Context(), 0, time.Hour)
	require.NoError(s.t, err)
	return hold
}

func (s *site) inspect(name string) leasehold.LockInfo {
	info, err := s.locks.Inspect(s.t.Context(), name)
	require.NoError(s.t, err)
	return info
}

func (s *site) awaitWaiters(name string, n int) {
	eventually(s.t, "it waits", func() bool { return len(s.inspect(name).Waiters) == n })
}

func (s *site) command(args ...string) *process {
	return command(s.t, binary, slices.Concat([]string{"--redis", s.addr}, args)...)
}

func (s *site) do(args ...string) outcome { return s.command(args...).run() }

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(poll) {
		require.True(t, time.Now().Before(deadline), "waited until %s", what)
	}
}

type process struct {
	*exec.Cmd
	t              *testing.T
	input          *os.File
	stdout, stderr syncbuf.Buffer
}

type outcome struct {
	status         int
	stdout, stderr string
}

// command prepares a process that knows of no server but those in args.
func command(t *testing.T, path string, args ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	p := &process{Cmd: exec.CommandContext(ctx, path, args...), t: t}
	p.Env, p.Stdout, p.Stderr, p.WaitDelay = append(os.Environ(), "REDIS_URL="), &p.stdout, &p.stderr, patience
	return p
}

func (p *process) run() outcome {
	require.NoError(p.t, p.Start())
	return p.wait()
}

// start gives the process an input that stays open until finish, or the test's end.
func (p *process) start() *process {
	r, w, err := os.Pipe()
	require.NoError(p.t, err)
	defer r.Close()
	p.t.Cleanup(func() { _ = w.Close() })
	p.Stdin, p.input = r, w
	require.NoError(p.t, p.Start())
	return p
}

func (p *process) finish() outcome {
	require.NoError(p.t, p.input.Close())
	return p.wait()
}

// wait also waits for all that shares the process's output to end.
func (p *process) wait() outcome {
	require.NotErrorIs(p.t, p.Wait(), exec.ErrWaitDelay)
	return outcome{p.ProcessState.ExitCode(), p.stdout.String(), p.stderr.String()}
}

func (p *process) await(text string) {
	p.t.Helper()
	for deadline := time.Now().Add(patience); !strings.Contains(p.stdout.String(), text); time.Sleep(poll) {
		require.True(p.t, time.Now().Before(deadline), "no %q in %q, with errors %q", text, &p.stdout, &p.stderr)
	}
}

// pidOf waits for a listener to be ready.
func (p *process) pidOf(name string) (pid int) {
	p.t.Helper()
	p.await(name + " is ")
	_, rest, _ := strings.Cut(p.stdout.String(), name+" is ")
	_, err := fmt.Sscan(rest, &pid)
	require.NoError(p.t, err)
	return pid
}

// requireOneLine checks a failure's status, and that it says why on one line.
func (o outcome) requireOneLine(t *testing.T, status int, why string) {
	t.Helper()
	require.Regexp(t, `^leasehold: [^\n]+\n$`, o.stderr)
	require.Contains(t, o.stderr, why)
	require.Equal(t, status, o.status, o.stderr)
}
