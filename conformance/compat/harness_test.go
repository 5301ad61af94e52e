package compat

import (
	"context"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/conformance/compat/peer"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/revision"
	"github.com/leasehold/leasehold/internal/testredis"
)

const (
	// earlier is the oldest commit whose clients must be able to share locks with today's.
	earlier = "56f5ae3"
	// patience bounds every wait for something that should happen.
	patience = 20 * time.Second
)

var (
	buildDir     string
	errNoHistory = errors.New("the earlier release is not at hand")
)

func TestMain(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "leasehold-compat-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

// build compiles the client against each release, to "old" and "new" in buildDir.
var build = sync.OnceValue(func() error {
	tree := filepath.Join(buildDir, "tree")
	if err := revision.Extract(context.Background(), earlier, tree); err != nil {
		return fmt.Errorf("%w: %w", errNoHistory, err)
	}
	copied := filepath.Join(tree, "conformance", "compat")
	if err := errors.Join(os.RemoveAll(copied), os.CopyFS(copied, os.DirFS("."))); err != nil {
		return err
	}
	for release, dir := range map[string]string{"old": copied, "new": "."} {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-o", filepath.Join(buildDir, release), "./client")
		cmd.Dir = dir
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("build the %s client: %w\n%s", release, err, out)
		}
	}
	return nil
})

// A mode is a way to deploy the library, with the kinds of lock that it offers.
type mode struct {
	name     string
	servers  int
	redisson bool
	kinds    []peer.Kind
}

var (
	queued   = mode{"queued", 1, false, []peer.Kind{peer.Mutex, peer.Writer, peer.Reader, peer.Semaphore, peer.Multi}}
	redisson = mode{"redisson", 1, true, []peer.Kind{peer.Mutex, peer.Writer, peer.Reader, peer.Multi}}
	quorum   = mode{"quorum", 3, false, []peer.Kind{peer.Mutex, peer.Multi}}
	allModes = []mode{queued, redisson, quorum}
)

// bothWays runs test with a as the old client and b as the new, and then the other way round.
func bothWays(t *testing.T, modes []mode, test func(t *testing.T, m mode, a, b process)) {
	err := build()
	if errors.Is(err, errNoHistory) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	require.NoError(t, err)
	for _, m := range modes {
		for _, releases := range [][2]string{{"old", "new"}, {"new", "old"}} {
			t.Run(fmt.Sprintf("%s/%s then %s", m.name, releases[0], releases[1]), func(t *testing.T) {
				t.Parallel()
				servers := make([]*testredis.Server, m.servers)
				for i := range servers {
					servers[i] = testredis.New(t)
				}
				test(t, m, start(t, releases[0], m, servers), start(t, releases[1], m, servers))
			})
		}
	}
}

// eachKind is bothWays for each kind of lock. The request has a name of its own.
func eachKind(t *testing.T, modes []mode, test func(t *testing.T, r peer.Request, a, b process)) {
	bothWays(t, modes, func(t *testing.T, m mode, a, b process) {
		for _, kind := range m.kinds {
			t.Run(string(kind), func(t *testing.T) {
				a.t, b.t = t, t
				test(t, peer.Request{Kind: kind, Name: "a {lock} of " + string(kind)}, a, b)
			})
		}
	})
}

// A process is a running client. Its methods fail the test unless they do as they say.
type process struct {
	t   *testing.T
	rpc *rpc.Client
	// link leads to the first server, and rdb looks at that server.
	link *faultlink.Link
	rdb  *redis.Client
}

func start(t *testing.T, release string, m mode, servers []*testredis.Server) process {
	cmd := exec.CommandContext(t.Context(), filepath.Join(buildDir, release))
	cmd.Stderr = t.Output()
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it

	p := process{t, rpc.NewClient(peer.Pipes{Reader: out, WriteCloser: in}), faultlink.New(t, servers[0].Addr()), servers[0].Client()}
	addrs := []string{p.link.Addr()}
	for _, s := range servers[1:] {
		addrs = append(addrs, s.Addr())
	}
	ask[bool](p, "Connect", peer.Deployment{Addrs: addrs, Redisson: m.redisson})
	return p
}

// A pending call has been sent to a process.
type pending[Reply any] struct {
	process
	call *rpc.Call
}

func send[Reply any](p process, method string, arg any) pending[Reply] {
	return pending[Reply]{p, p.rpc.Go("Peer."+method, arg, new(Reply), nil)}
}

func (c pending[Reply]) over() bool {
	select {
	case <-c.call.Done:
		c.call.Done <- c.call // for the next look
		return true
	default:
		return false
	}
}

func (c pending[Reply]) reply() Reply {
	c.t.Helper()
	c.eventually(c.call.ServiceMethod+" returns", c.over)
	require.NoError(c.t, c.call.Error)
	return *c.call.Reply.(*Reply)
}

func ask[Reply any](p process, method string, arg any) Reply {
	p.t.Helper()
	return send[Reply](p, method, arg).reply()
}

func (p process) eventually(what string, cond func() bool) {
	p.t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(time.Millisecond) {
		require.True(p.t, time.Now().Before(deadline), "waited %v until %s", patience, what)
	}
}

// hold takes a lock that is free. It waits, since the slowest server of a quorum
// may not have heard of the last release yet.
func (p process) hold(r peer.Request) peer.Grant {
	p.t.Helper()
	r.Wait = patience / 2
	g := ask[peer.Grant](p, "Lock", r)
	require.False(p.t, g.Busy)
	return g
}

func (p process) isBusy(r peer.Request) {
	p.t.Helper()
	require.True(p.t, ask[peer.Grant](p, "Lock", r).Busy)
}

func (p process) release(g peer.Grant) {
	p.t.Helper()
	ask[bool](p, "Unlock", g)
}

// queue returns once a call for the lock has been refused, and waits.
func (p process) queue(r peer.Request) pending[peer.Grant] {
	p.t.Helper()
	r.Wait = time.Hour
	before := ask[int64](p, "Waits", true)
	waiter := send[peer.Grant](p, "Lock", r)
	p.eventually("the call waits", func() bool { return ask[int64](p, "Waits", true) > before })
	require.False(p.t, waiter.over())
	return waiter
}
