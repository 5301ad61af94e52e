// Package testredis starts real Redis servers on loopback, alone or as a
// topology, for tests and benchmarks.
//
// Each topology has a Start function, which returns an error, and a New
// function, which takes a test and cleans up after it. Their args are extra
// server arguments, such as "--maxmemory", "1mb". LEASEHOLD_REDIS_SERVER names
// the binary; the default is redis-server on PATH.
package testredis

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	host = "127.0.0.1"

	// These ports, and the cluster bus ports 10,000 above them, lie below the
	// ephemeral range, so no outgoing connection takes a killed server's port.
	firstPort, ports = 12000, 10000

	patience = 30 * time.Second // for a server or a topology to become ready

	// With no dump on either side of a sync, a restarted server is empty.
	dataConfig = `save ""
appendonly no
repl-diskless-sync yes
repl-diskless-sync-delay 0
repl-diskless-load swapdb
`
)

// ErrNoBinary means that there is no server to run.
var ErrNoBinary = errors.New("no Redis server: install redis-server or set LEASEHOLD_REDIS_SERVER")

var errPortTaken = errors.New("the port is taken")

// Server is one server process. It is safe for concurrent use.
type Server struct {
	binary string
	dir    string
	port   int
	args   []string
	admin  *redis.Client
	owned  closers

	mu      sync.Mutex // guards the rest
	process *os.Process
	exited  chan struct{}
}

// Start starts an empty server that persists nothing.
func Start(args ...string) (*Server, error) { return start(dataConfig, args) }

func start(config string, args []string) (*Server, error) {
	binary, err := exec.LookPath(cmp.Or(os.Getenv("LEASEHOLD_REDIS_SERVER"), "redis-server"))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoBinary, err)
	}
	dir, err := os.MkdirTemp("", "testredis-")
	if err != nil {
		return nil, err
	}
	s := &Server{binary: binary, dir: dir, args: args}
	// Binding is the only test of a port that no other process can overtake.
	for range 20 {
		s.port = firstPort + rand.IntN(ports)
		if err = s.settle(config); !errors.Is(err, errPortTaken) {
			break
		}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	s.admin = s.Client()
	return s, nil
}

// settle starts the server on s.port. The UDP port of that number stays bound
// until Close, so that no other test starts a server there while this one is dead.
func (s *Server) settle(config string) error {
	claim, err := net.ListenPacket("udp", s.Addr())
	if err != nil {
		return fmt.Errorf("%w: %w", errPortTaken, err)
	}
	own(&s.owned, claim)
	text := fmt.Sprintf("bind %s\nport %d\ndir %q\n%s", host, s.port, s.dir, config)
	if err := os.WriteFile(s.path("redis.conf"), []byte(text), 0o600); err != nil {
		return err
	}
	return s.launch()
}

// Addr returns the server's host and port.
func (s *Server) Addr() string { return host + ":" + strconv.Itoa(s.port) }

// URL returns the server's redis:// URL.
func (s *Server) URL() string { return "redis://" + s.Addr() }

// Client returns a new client with default options, which Close closes.
func (s *Server) Client() *redis.Client {
	return own(&s.owned, redis.NewClient(&redis.Options{Addr: s.Addr()}))
}

// Log returns what the server has printed since it last started.
func (s *Server) Log() string {
	text, _ := os.ReadFile(s.path("log"))
	return string(text)
}

// Kill ends the process, frozen or not, as a crash would, and waits for it.
func (s *Server) Kill() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kill()
}

// Restart kills the server if it runs, and starts it again on the same port.
// Its role under Sentinel or in a cluster survives; by default its data does not.
func (s *Server) Restart() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kill()
	return s.launch()
}

// Freeze stops the process. Its connections stay open and go unanswered.
// On Windows it returns [errors.ErrUnsupported].
func (s *Server) Freeze() error { return s.setFrozen(true) }

// Thaw lets a frozen process run again.
func (s *Server) Thaw() error { return s.setFrozen(false) }

// Close closes the server's clients, kills it and removes its files.
func (s *Server) Close() {
	s.owned.close()
	s.Kill()
	_ = os.RemoveAll(s.dir)
}

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

func (s *Server) setFrozen(frozen bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.process == nil {
		return os.ErrProcessDone
	}
	return setFrozen(s.process, frozen)
}

func (s *Server) kill() {
	if s.process != nil {
		_ = s.process.Kill()
		<-s.exited
		s.process = nil
	}
}

// launch reads readiness from the process's own log: an answer on the port
// could come from a stranger.
func (s *Server) launch() error {
	if err := s.spawn(); err != nil {
		return fmt.Errorf("run %s: %w", s.binary, err)
	}
	deadline := time.After(patience)
	for {
		select {
		case <-s.exited:
			if s.logged("Address already in use") {
				return fmt.Errorf("start a server on %s: %w", s.Addr(), errPortTaken)
			}
			return fmt.Errorf("%s exited:\n%s", s.binary, s.Log())
		case <-deadline:
			s.kill()
			return fmt.Errorf("%s is not ready after %v:\n%s", s.binary, patience, s.Log())
		case <-time.After(2 * time.Millisecond):
			if s.logged("Ready to accept connections") || s.logged("+monitor master") {
				return nil
			}
		}
	}
}

func (s *Server) logged(text string) bool { return strings.Contains(s.Log(), text) }

func (s *Server) spawn() error {
	log, err := os.Create(s.path("log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd := exec.Command(s.binary, append([]string{s.path("redis.conf")}, s.args...)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, dieWithParent()

	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		// The parent whose death Linux signals is the thread that forked.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return nil
}
