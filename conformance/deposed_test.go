package conformance

import (
	"context"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// stranded returns a Client that from strand on reaches only the shard's primary.
func stranded(t *testing.T, d rig.Replicated, s rig.Shard, opts ...leasehold.Option) (c *leasehold.Client, strand func()) {
	access, links := d.Access().Linked(t, d.Servers()...)
	return warm(t, access, append(opts, inOneSlot)...), func() {
		for server, link := range links {
			if server != s.Primary {
				link.Silence(faultlink.Both)
			}
		}
	}
}

func TestDeposedPrimaryGrantsNothing(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		s := d.Shard(oneSlot)
		idle, strandIdle := stranded(t, d, s)
		holder, strandHolder := stranded(t, d, s, leasehold.WithLease(6*time.Second))
		old := take(t, fenced, holder, "held")
		strandIdle()
		strandHolder()
		if c, ok := d.(*rig.Sharded); ok {
			c.Isolate(s) // or it would hear of its successor at once
		}
		d.Promote(s)
		require.Equal(t, "master", rig.Info(s.Primary, "replication", "role"))

		each(kinds, func(k kind) {
			assert.ErrorIs(t, try(t, k.hold, idle, k.name), leasehold.ErrUnavailable, k.name)
		})
		next := take(t, fenced, d.Access().Client(t, inOneSlot), "held")
		assert.ErrorIs(t, old.Err(), leasehold.ErrLost)
		assert.Greater(t, next.Token(), old.Token())
	})
}

func awaitAlone(t *testing.T, primary *testredis.Server) {
	t.Helper()
	rig.Await(t, "the replica to leave", func() error {
		n := rig.Info(primary, "replication", "connected_slaves")
		return rig.Want(n == "0", n)
	})
}

// After SENTINEL FAILOVER the sentinels name the old primary for about a second
// more, and a process that starts then has never seen its replica.
func TestNewClientOnADeposedPrimary(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s, old := d.Shard(""), d.Access()
	d.Promote(s)
	awaitAlone(t, s.Primary)
	take(t, mutex, d.Access().Client(t), "a")
	assert.ErrorIs(t, try(t, mutex, old.Client(t), "a"), leasehold.ErrUnavailable)
}

// Cut off from the cluster bus, the old primary serves for a node timeout more.
func TestNewClientOnADeposedClusterPrimary(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	s := d.Shard(oneSlot)
	rig.Do(t, s.Primary, "config", "set", "cluster-node-timeout", 2*rig.Patience.Milliseconds())
	old, links := d.Access().Linked(t, d.Servers()...)
	old.Addrs = []string{s.Primary.Addr()}
	for server, link := range links {
		if server != s.Primary {
			link.Refuse()
		}
	}
	d.Isolate(s)
	d.Promote(s)
	awaitAlone(t, s.Primary)
	take(t, mutex, rig.Access{Topology: rig.Cluster, Addrs: []string{s.Replica.Addr()}}.Client(t, inOneSlot), "a")

	err := try(t, mutex, old.Client(t, inOneSlot), "a")
	assert.ErrorIs(t, err, leasehold.ErrUnavailable)
	assert.ErrorContains(t, err, "not acknowledged")
}

func TestNewClientOnAClusterPrimaryWhoseReplicaHasFailed(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	c := admit(t, d.Access(), clusterACL(t), d.Nodes()...).Client(t)
	s := d.Shard(c.Mutex("a").Key())
	s.Replica.Kill()
	rig.Await(t, "the cluster to agree", func() error {
		nodes := rig.Admin(s.Primary).ClusterNodes(t.Context()).Val()
		return rig.Want(strings.Contains(nodes, " slave,fail ") || strings.Contains(nodes, " slave,fail,"), nodes)
	})
	assert.NoError(t, try(t, mutex, c, "a"))
	assertNothingDenied(t, s.Primary)
}

// Each primary keeps its note in a slot of its own, whichever lock is asked for.
func TestOnlyTheFirstNewcomersWaitOnAClusterWithoutItsReplicas(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	access := admit(t, d.Access(), clusterACL(t), d.Nodes()...)
	first := access.Client(t)
	names := map[*testredis.Server][]string{}
	for i := range 30 {
		name := strconv.Itoa(i)
		primary := d.Shard(first.Mutex(name).Key()).Primary
		names[primary] = append(names[primary], name)
	}
	for _, s := range d.Shards() {
		rig.Do(t, s.Replica, "config", "set", "masterauth", "wrong")
		rig.Do(t, s.Primary, "client", "kill", "type", "replica")
		awaitAlone(t, s.Primary)
	}

	var waiters []*waiter
	for _, s := range d.Shards() {
		assert.ErrorIs(t, try(t, mutex, first, names[s.Primary][0]), leasehold.ErrUnavailable)
		waiters = append(waiters, wait(t, mutex, first, names[s.Primary][0]))
	}
	for _, w := range waiters {
		w.entered(t)
	}
	for _, s := range d.Shards() {
		assert.NoError(t, try(t, mutex, access.Client(t), names[s.Primary][1]))
	}
	assertNothingDenied(t, d.Primaries...)
}

func TestPrimaryWhoseReplicaHasLeft(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	usual, strict := warm(t, d.Access()), warm(t, d.Access(), leasehold.WithReplicas(1))
	left := time.Now()
	s.Replica.Kill()
	awaitAlone(t, s.Primary)

	first := wait(t, mutex, d.Access().Client(t), "first")
	take(t, mutex, usual, "a")
	assert.GreaterOrEqual(t, time.Since(left), 15*time.Second, "it may have been deposed")
	first.entered(t)
	admin := rig.Admin(s.Primary)
	notes := admin.Keys(t.Context(), "lock:leasehold-alone:*").Val()
	require.Len(t, notes, 1)
	rig.Do(t, s.Primary, "expire", notes[0], 60)
	assert.NoError(t, try(t, mutex, d.Access().Client(t), "later"), "only the first newcomers wait")
	assert.Greater(t, admin.TTL(t.Context(), notes[0]).Val(), time.Minute, "each newcomer keeps the note alive")
	assert.ErrorIs(t, try(t, mutex, strict, "b"), leasehold.ErrUnavailable)
	newcomer := d.Access().Client(t, leasehold.WithReplicas(1))
	assert.ErrorIs(t, try(t, mutex, newcomer, "c"), leasehold.ErrUnavailable)
}

func replicaOf(t *testing.T, primary *testredis.Server) *testredis.Server {
	host, port, _ := strings.Cut(primary.Addr(), ":")
	return testredis.New(t, "--replicaof", host, port)
}

func depose(t *testing.T, primary, replica *testredis.Server) {
	t.Helper()
	rig.Do(t, replica, "replicaof", "no", "one")
	awaitAlone(t, primary)
}

// What was noted while the replica had yet to get its copy says nothing of when it left.
func TestNewClientOnAPrimaryDeposedLongAfterASync(t *testing.T) {
	t.Parallel()
	primary := testredis.New(t, "--rdb-key-save-delay", "2000000")
	rig.Do(t, primary, "set", "slow", "to copy")
	replica := replicaOf(t, primary)
	rig.Await(t, "the sync to begin", func() error {
		return rig.Want(rig.Info(primary, "replication", "repl_backlog_active") == "1", "no backlog")
	})
	reach(t, rig.Direct(primary).Client(t), "a")
	require.NoError(t, primary.AwaitReplica())
	for _, note := range rig.Admin(primary).Keys(t.Context(), "*leasehold-alone*").Val() {
		rig.Do(t, primary, "set", note, time.Now().Add(-time.Minute).UnixMicro(), "keepttl")
	}

	depose(t, primary, replica)
	assert.ErrorIs(t, try(t, mutex, rig.Direct(primary).Client(t), "a"), leasehold.ErrUnavailable)
}

func TestDeposedPrimaryThatRestartsGrantsNothing(t *testing.T) {
	t.Parallel()
	for name, saves := range map[string]bool{"empty": false, "from a snapshot": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := rig.NewPair(t)
			s, c := d.Shard(""), warm(t, d.Access())
			if saves {
				rig.Await(t, "a snapshot", func() error { return rig.Admin(s.Primary).Save(t.Context()).Err() })
			}
			s.Primary.Kill()
			d.Promote(s)
			require.NoError(t, s.Primary.Restart())
			time.Sleep(100 * time.Millisecond) // so that the client looks again
			assert.ErrorIs(t, try(t, mutex, c, "a"), leasehold.ErrUnavailable)
		})
	}
}

func TestClientThatMeetsTheNewPrimaryAndThenTheOld(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	depose(t, s.Primary, s.Replica)
	var addr atomic.Value
	addr.Store(s.Replica.Addr())
	c := rig.Own(t, []redis.UniversalClient{redis.NewClient(&redis.Options{
		Addr: s.Replica.Addr(),
		Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr.Load().(string))
		},
	})})
	require.NoError(t, take(t, mutex, c, "warm").Unlock())

	addr.Store(s.Primary.Addr())
	s.Replica.Kill()
	assert.ErrorIs(t, try(t, mutex, c, "a"), leasehold.ErrUnavailable)
	assert.Positive(t, calls(s.Primary, "wait"))
}

func TestReplicaThatComesAndTakesOverWhileAClientPauses(t *testing.T) {
	t.Parallel()
	primary := testredis.New(t)
	c := warm(t, rig.Direct(primary))
	paused := time.After(2 * time.Second)
	replica := replicaOf(t, primary)
	require.NoError(t, primary.AwaitReplica())
	depose(t, primary, replica)
	<-paused
	assert.ErrorIs(t, try(t, mutex, c, "a"), leasehold.ErrUnavailable)
}
