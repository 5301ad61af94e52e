package contract

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/mockproxy"
	"github.com/leasehold/leasehold/internal/syncbuf"
	"github.com/leasehold/leasehold/internal/testredis"
)

// patience bounds every wait for something that should happen.
const patience = 20 * time.Second

// TestMain fails the run if a goroutine of the library outlives the tests.
//
// LEASEHOLD_REDIS_SERVER picks the server's binary, and LEASEHOLD_RESP=2 picks RESP2.
// LEASEHOLD_LUA names a Lua 5.4 interpreter, which then runs the scripts for the shared servers.
// LEASEHOLD_KVROCKS names a Kvrocks binary to run in place of Redis.
func TestMain(m *testing.M) {
	if job := os.Getenv(jobVariable); job != "" {
		if err := runChild(job); err != nil {
			panic(err)
		}
		return
	}
	// Most tests sleep on a lease, so far more can run at once than there are cores.
	// Under the race detector so many would starve their embedded servers.
	parallel := "128"
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		parallel = "48"
	}
	if err := errors.Join(flag.Set("test.parallel", parallel), useKvrocks()); err != nil {
		panic(err)
	}
	logging.Disable()
	code := m.Run()
	for _, stop := range sharedStops.all() {
		stop()
	}
	if left := leakedGoroutines(); len(left) > 0 {
		fmt.Fprintf(os.Stderr, "%d goroutines outlived the tests:\n\n%s\n", len(left), strings.Join(left, "\n\n"))
		code = 1
	}
	os.Exit(code)
}

var libraryPackages = []string{
	".", "/internal/clock.", "/internal/inbox.", "/internal/primary.", "/internal/quorum.", "/internal/redisson.",
	"/internal/sender.", "/internal/store.", "/internal/wake.", "/internal/witness.", "/internal/goredis.",
}

// libraryGoroutines returns the stacks of the goroutines that run, or were started
// by, the library's code.
func libraryGoroutines() []string {
	const module = "github.com/leasehold/leasehold"
	buf := make([]byte, 32<<20)
	stacks := strings.Split(string(buf[:runtime.Stack(buf, true)]), "\n\n")
	return slices.DeleteFunc(stacks, func(stack string) bool {
		return !slices.ContainsFunc(libraryPackages, func(pkg string) bool {
			return strings.Contains(stack, module+pkg)
		})
	})
}

// leakedGoroutines is libraryGoroutines, once they have had time to end.
func leakedGoroutines() []string {
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if left := libraryGoroutines(); len(left) == 0 || time.Now().After(deadline) {
			return left
		}
	}
}

// A topology is one way to deploy Redis and to make a Client for it.
type topology struct {
	name string
	// start returns the addresses of the servers.
	start                               func(t *testing.T) []string
	redisson, sentinel, cluster, quorum bool
}

// queued reports whether waiters queue in Redis, instead of racing.
func (tp topology) queued() bool { return !tp.redisson && !tp.quorum }

var (
	onMiniredis = topology{name: "miniredis", start: func(t *testing.T) []string {
		s, err := embedded.Start()
		require.NoError(t, err)
		t.Cleanup(s.Close)
		return []string{s.Addr()}
	}}
	onRedis    = topology{name: "redis", start: sharedServers(1)}
	onRedisson = topology{name: "redisson", start: onRedis.start, redisson: true}
	onQuorum   = topology{name: "quorum", start: sharedServers(3), quorum: true}
	onSentinel = topology{name: "sentinel", sentinel: true, start: shared(func() (*testredis.Sentinel, error) {
		return testredis.StartSentinel()
	}, (*testredis.Sentinel).Addrs)}
	onCluster = topology{name: "cluster", cluster: true, start: shared(func() (*testredis.Cluster, error) {
		return testredis.StartCluster(3, false)
	}, (*testredis.Cluster).Addrs)}

	// oneServer are the topologies on which env.linked works.
	oneServer        = []topology{onMiniredis, onRedis}
	queuedTopologies = []topology{onMiniredis, onRedis, onSentinel, onCluster}
	allTopologies    = []topology{onMiniredis, onRedis, onSentinel, onCluster, onRedisson, onQuorum}
)

var (
	sharedStops syncList[func()]
	envCount    atomic.Int64
)

// shared starts servers for the first test that asks, and leaves them to TestMain to stop.
func shared[T interface{ Close() }](start func() (T, error), addrs func(T) []string) func(*testing.T) []string {
	once := sync.OnceValues(func() (T, error) {
		started, err := start()
		if err == nil {
			sharedStops.add(started.Close)
		}
		return started, err
	})
	return func(t *testing.T) []string {
		started, err := once()
		if errors.Is(err, testredis.ErrNoBinary) && os.Getenv("CI") != "true" {
			t.Skip(err)
		}
		require.NoError(t, err)
		return addrs(started)
	}
}

func addrOf[T interface{ Addr() string }](s T) []string { return []string{s.Addr()} }

// behindLua has each test's scripts run by an interpreter of its own.
func behindLua(interpreter string, server func(*testing.T) []string) func(*testing.T) []string {
	return func(t *testing.T) []string { return addrOf(mockproxy.NewLua(t, interpreter, server(t)[0])) }
}

func sharedServers(n int, args ...string) func(*testing.T) []string {
	starts := make([]func(*testing.T) []string, n)
	for i := range starts {
		starts[i] = shared(func() (*testredis.Server, error) { return testredis.Start(args...) }, addrOf)
		if interpreter := os.Getenv("LEASEHOLD_LUA"); interpreter != "" {
			starts[i] = behindLua(interpreter, starts[i])
		}
	}
	return func(t *testing.T) (addrs []string) {
		for _, start := range starts {
			addrs = append(addrs, start(t)...)
		}
		return addrs
	}
}

// An env is one test's share of a topology. Other tests may be using the same
// servers, under other prefixes.
type env struct {
	topology
	t      *testing.T
	addrs  []string
	prefix string
	// rdbs are for looking at the keys. Only a quorum has more than the first, rdb.
	rdbs []redis.UniversalClient
	rdb  redis.UniversalClient
	// logs has what the env's Clients have logged.
	logs syncbuf.Buffer
}

// onEach runs test on each topology, in parallel with all other tests.
func onEach(t *testing.T, topologies []topology, test func(t *testing.T, e *env)) {
	t.Parallel()
	for _, tp := range topologies {
		t.Run(tp.name, func(t *testing.T) {
			t.Parallel()
			test(t, newEnv(t, tp))
		})
	}
}

var pacing sync.Mutex

// pace lets tests start one at a time, and only while goroutines get to run when
// they are due. A crowd starting at once would make those under way miss their leases.
func pace() {
	const step = 5 * time.Millisecond
	pacing.Lock()
	defer pacing.Unlock()
	for range 20 {
		began := time.Now()
		time.Sleep(step)
		runtime.Gosched()
		if time.Since(began) < 2*step {
			return
		}
	}
}

func newEnv(t *testing.T, tp topology) *env {
	e := &env{topology: tp, t: t, addrs: tp.start(t), prefix: fmt.Sprintf("t%d:", envCount.Add(1))}
	pace()
	e.rdbs = e.connect()
	e.rdb = e.rdbs[0]
	return e
}

// privateEnv has a real server of its own, for a test to restart, fill or reconfigure.
func privateEnv(t *testing.T) (*env, *testredis.Server) {
	s := testredis.New(t)
	return newEnv(t, topology{name: "private", start: func(*testing.T) []string { return []string{s.Addr()} }}), s
}

// protocol is the version of RESP under test.
func protocol() int {
	if os.Getenv("LEASEHOLD_RESP") == "2" {
		return 2
	}
	return 3
}

// dial returns a go-redis client that speaks the protocol under test, and closes
// it when the test ends.
func (e *env) dial(o redis.UniversalOptions) redis.UniversalClient {
	o.Protocol = protocol()
	rdb := redis.NewUniversalClient(&o)
	// In go-redis 9.19 this waits for a read from a silent link, which is closed only afterwards.
	e.t.Cleanup(func() { go func() { _ = rdb.Close() }() })
	return rdb
}

// connect returns a new go-redis client, or one for each server of a quorum.
func (e *env) connect() (rdbs []redis.UniversalClient) {
	if e.sentinel {
		return append(rdbs, e.dial(redis.UniversalOptions{Addrs: e.addrs, MasterName: testredis.MasterName}))
	}
	if e.cluster {
		return append(rdbs, e.dial(redis.UniversalOptions{Addrs: e.addrs}))
	}
	for _, addr := range e.addrs {
		rdbs = append(rdbs, e.dial(redis.UniversalOptions{Addrs: []string{addr}}))
	}
	return rdbs
}

// client returns a Client with connections of its own, as another process would have.
func (e *env) client(opts ...leasehold.Option) *leasehold.Client {
	return e.clientOn(e.connect(), opts...)
}

// linked is client, with a faulty link between it and the one server.
func (e *env) linked(opts ...leasehold.Option) (*leasehold.Client, *faultlink.Link) {
	link := faultlink.New(e.t, e.addrs[0])
	return e.clientWith(redis.UniversalOptions{Addrs: []string{link.Addr()}}, opts...), link
}

// clientWith is client, with go-redis options of the test's choosing.
func (e *env) clientWith(o redis.UniversalOptions, opts ...leasehold.Option) *leasehold.Client {
	return e.clientOn([]redis.UniversalClient{e.dial(o)}, opts...)
}

// clientOn returns a Client with the env's prefix and logger, and closes it when the test ends.
func (e *env) clientOn(rdbs []redis.UniversalClient, opts ...leasehold.Option) *leasehold.Client {
	e.t.Helper()
	all := []leasehold.Option{leasehold.WithPrefix(e.prefix), leasehold.WithLogger(slog.New(slog.NewTextHandler(&e.logs, nil)))}
	if e.redisson {
		all = append(all, leasehold.WithRedisson())
	}
	all = append(all, opts...)
	var (
		c   *leasehold.Client
		err error
	)
	if len(rdbs) > 1 {
		c, err = leasehold.NewQuorum(rdbs, all...)
	} else {
		c, err = leasehold.New(rdbs[0], all...)
	}
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = c.Close() })
	return c
}

// A syncList collects values from any goroutine.
type syncList[T any] struct {
	mu     sync.Mutex
	values []T
}

func (l *syncList[T]) add(v T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.values = append(l.values, v)
}

func (l *syncList[T]) all() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.values)
}

// eventually polls cond on the test's goroutine, and fails the test if it stays false.
func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 50*time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited %v until %s", patience, what)
		time.Sleep(pause)
	}
}

// receive returns the next value of ch, and fails the test if none comes.
func receive[T any](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(patience):
		require.FailNow(t, "nothing came", "waited %v", patience)
	}
	return v
}

// causeOf waits for ctx to end, and returns why it did.
func causeOf(t *testing.T, ctx context.Context) error {
	t.Helper()
	receive(t, ctx.Done())
	return context.Cause(ctx)
}
