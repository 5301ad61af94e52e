package redisson

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

const (
	newest = "4.8.0"
	oldest = "3.16.8"
	// batching renews many read locks in one script, and misses their timeout keys.
	batching = "3.49.0"

	// lease is both sides' watchdog lease.
	lease   = 3 * time.Second
	renewed = leasehold.AutoRenew
	// patience bounds every wait. A long lease outlasts it, so nothing that a
	// test waits for can come from that lease running out.
	patience = 30 * time.Second
	long     = 10 * time.Minute
)

// What the tests share is started on first use, and stopped by TestMain.
var (
	sharedMu sync.Mutex
	shared   = map[string]func() (any, error){}
	closers  []func()
)

func TestMain(m *testing.M) {
	if addrs := os.Getenv(victimAddrs); addrs != "" {
		holdUntilKilled(strings.Fields(addrs), os.Args[1:])
		return
	}
	m.Run()
	for i := len(closers) - 1; i >= 0; i-- {
		closers[i]()
	}
}

func share[T any](t *testing.T, name string, start func() (T, error), stop func(T)) T {
	t.Helper()
	sharedMu.Lock()
	if shared[name] == nil {
		shared[name] = sync.OnceValues(func() (any, error) {
			value, err := start()
			if err == nil && stop != nil {
				sharedMu.Lock()
				defer sharedMu.Unlock()
				closers = append(closers, func() { stop(value) })
			}
			return value, err
		})
	}
	get := shared[name]
	sharedMu.Unlock()
	value, err := get()
	if errors.Is(err, testredis.ErrNoBinary) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	require.NoError(t, err)
	return value.(T)
}

// A setup is a version of Redisson on a topology.
type setup struct {
	version string
	cluster bool
}

var setups = []setup{{newest, false}, {newest, true}, {oldest, false}, {oldest, true}}

func (s setup) String() string {
	if s.cluster {
		return s.version + "-cluster"
	}
	return s.version + "-server"
}

// A stage is one test's Go client, beside a JVM and servers that tests share.
type stage struct {
	setup
	t         *testing.T
	classPath string
	addrs     []string
	nodes     []*redis.Client
	jvm       *jvm
	rdb       redis.UniversalClient // the test's own
	client    *leasehold.Client
	tap       *tap // on client's connections
}

func (s setup) open(t *testing.T) *stage {
	t.Helper()
	needJava(t)
	st := &stage{setup: s, t: t, tap: &tap{}}
	st.classPath = share(t, s.version, func() (string, error) { return build(s.version) }, nil)
	if s.cluster {
		// A busy machine must not look like a failed node.
		start := func() (*testredis.Cluster, error) {
			return testredis.StartCluster(3, false, "--cluster-node-timeout", "60000")
		}
		st.addrs = share(t, "cluster", start, (*testredis.Cluster).Close).Addrs()
	} else {
		start := func() (*testredis.Server, error) { return testredis.Start() }
		st.addrs = []string{share(t, "server", start, (*testredis.Server).Close).Addr()}
	}
	st.jvm = share(t, s.String(), st.startJVM, (*jvm).kill)

	connect := func(options *redis.UniversalOptions) redis.UniversalClient {
		rdb := redis.NewUniversalClient(options)
		t.Cleanup(func() { _ = rdb.Close() })
		return rdb
	}
	for _, addr := range st.addrs {
		st.nodes = append(st.nodes, connect(&redis.UniversalOptions{Addrs: []string{addr}}).(*redis.Client))
	}
	st.rdb = connect(&redis.UniversalOptions{Addrs: st.addrs})
	var err error
	st.client, err = newClient(connect(&redis.UniversalOptions{Addrs: st.addrs, Dialer: st.tap.dial}))
	require.NoError(t, err)
	t.Cleanup(func() { _ = st.client.Close() })
	return st
}

func (s *stage) startJVM() (*jvm, error) { return startJVM(s.classPath, s.addrs) }

func newClient(rdb redis.UniversalClient) (*leasehold.Client, error) {
	return leasehold.New(rdb, leasehold.WithRedisson(), leasehold.WithLease(lease),
		leasehold.WithTimeout(patience/3), leasehold.WithLogger(slog.New(slog.DiscardHandler)))
}

// together runs a subtest for each case, all at once. They mostly sleep, so the
// limit of t.Parallel would only waste time.
func together[T interface{ String() string }](t *testing.T, cases []T, f func(*testing.T, T)) {
	needJava(t)
	var running sync.WaitGroup
	for _, c := range cases {
		running.Go(func() { t.Run(c.String(), func(t *testing.T) { f(t, c) }) })
	}
	running.Wait()
}

// everywhere runs f with both versions on both topologies.
func everywhere(t *testing.T, f func(*testing.T, *stage)) {
	together(t, setups, func(t *testing.T, s setup) { f(t, s.open(t)) })
}

// eachOf is everywhere for each of the cases.
func eachOf[T interface{ String() string }](t *testing.T, cases []T, f func(*testing.T, *stage, T)) {
	together(t, setups, func(t *testing.T, s setup) {
		together(t, cases, func(t *testing.T, c T) { f(t, s.open(t), c) })
	})
}

// name returns a name that no other test uses, and that is no prefix of one.
func name() string { return "order:" + unique() + ":lock" }

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited %v for %s", patience, what)
	}
}

// throughout runs check again and again for d.
func throughout(d time.Duration, check func()) {
	for deadline := time.Now().Add(d); time.Now().Before(deadline); {
		time.Sleep(100 * time.Millisecond)
		check()
	}
}

func (s *stage) ttl(key string) time.Duration {
	s.t.Helper()
	ttl, err := s.rdb.PTTL(s.t.Context(), key).Result()
	require.NoError(s.t, err)
	return ttl
}

func (s *stage) exists(key string) bool { s.t.Helper(); return s.ttl(key) != -2 }

func (s *stage) fields(key string) map[string]string {
	s.t.Helper()
	fields, err := s.rdb.HGetAll(s.t.Context(), key).Result()
	require.NoError(s.t, err)
	return fields
}

// channels counts the plain and the sharded channels of names with that prefix.
func (s *stage) channels(prefix string) (plain, sharded int) {
	s.t.Helper()
	for _, node := range s.nodes {
		names, err := node.PubSubChannels(s.t.Context(), "*{"+prefix+"*").Result()
		require.NoError(s.t, err)
		plain += len(names)
		// Redis 6.2 has no sharded channels, and refuses.
		sharded += len(node.PubSubShardChannels(s.t.Context(), "*{"+prefix+"*").Val())
	}
	return plain, sharded
}

// hasShards reports whether the servers are a cluster with sharded channels.
func (s *stage) hasShards() bool {
	return s.cluster && s.nodes[0].PubSubShardChannels(context.Background(), "none").Err() == nil
}
