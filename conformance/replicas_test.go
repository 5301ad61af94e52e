package conformance

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

var inOneSlot = leasehold.WithPrefix(oneSlot)

func TestStalledReplicaThenPromotion(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		s := d.Shard(oneSlot)
		clients := []*leasehold.Client{warm(t, d.Access(), inOneSlot), d.Access().Client(t, inOneSlot)}
		unprotected := d.Access().Client(t, inOneSlot, leasehold.WithReplicas(0))
		resume := d.Stall(s)

		// The second Client's very first request meets the stall.
		each([]int{0, 1}, func(i int) {
			each(kinds, func(k kind) {
				assert.ErrorIs(t, try(t, k.hold, clients[i], k.name+strconv.Itoa(i)), leasehold.ErrUnavailable, k.name)
			})
		})
		awaitNoLocks(t, s.Primary)
		take(t, mutex, unprotected, "control")

		s.Primary.Kill()
		d.AwaitPromotion(s)
		resume()
		b := d.Access().Client(t, inOneSlot)
		require.NoError(t, take(t, mutex, b, "warm").Unlock())
		for _, k := range kinds {
			assert.NoError(t, try(t, k.rival, b, k.name+"0"))
		}
		assert.NoError(t, try(t, mutex, b, "control"), "the stall must be one that loses an unacknowledged grant")
	})
}

func TestAcknowledgedHoldOutlivesItsPrimary(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		s, a := d.Shard(oneSlot), d.Access().Client(t, inOneSlot, leasehold.WithLease(time.Hour))
		for _, k := range kinds {
			take(t, k.hold, a, k.name)
		}
		s.Primary.Kill()
		d.AwaitPromotion(s)
		b := warm(t, d.Access(), inOneSlot)
		for _, k := range kinds {
			assert.ErrorIs(t, try(t, k.rival, b, k.name), leasehold.ErrBusy)
		}
	})
}

// On Redis 8 and Valkey, WAIT covers only the writes of its own connection.
func TestUnacknowledgedRenewalDoesNotCount(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	a := d.Access().Client(t, leasehold.WithLease(5*time.Second))
	long := take(t, mutex, d.Access().Client(t), "long")
	var held []context.Context
	for _, k := range kinds {
		ctx, _, err := k.hold(t.Context(), a, k.name, rig.Patience)
		require.NoError(t, err)
		held = append(held, ctx)
	}
	s := d.Shard("")
	d.Stall(s)
	rig.Do(t, s.Primary, "client", "kill", "type", "normal")

	assert.ErrorIs(t, long.Extend(t.Context(), time.Hour), leasehold.ErrUnavailable)
	assert.Less(t, time.Until(long.Until()), defaultLease)
	for _, ctx := range held {
		receive(t, "the hold to end", ctx.Done())
		assert.ErrorIs(t, context.Cause(ctx), leasehold.ErrLost)
	}
}

func TestHandOffWaitsForTheReplica(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	contests := contendInQueue(t, "", d.Access().Client(t), d.Access().Client(t))
	resume := d.Stall(s)
	for _, c := range contests {
		require.NoError(t, c.hold.Unlock(), "a release needs no acknowledgement")
	}
	before := calls(s.Primary, "wait")
	rig.Await(t, "claims to be made again", func() error {
		return rig.Want(calls(s.Primary, "wait") > before+2*len(contests), "too few")
	})
	for _, c := range contests {
		assert.True(t, c.waiter.waiting(), "%s was entered without the replica", c.name)
	}
	resume()
	for _, c := range contests {
		assert.NoError(t, c.waiter.entered(t).Unlock())
	}
	awaitNoLocks(t, s.Primary)
}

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

func TestReplicaAddedLaterIsWaitedFor(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	d.Promote(d.Shard(""))
	c := warm(t, d.Access())
	d.Settle()
	d.Stall(d.Shard(""))
	time.Sleep(100 * time.Millisecond) // as long as a new replica may go unnoticed
	assert.ErrorIs(t, try(t, mutex, c, "a"), leasehold.ErrUnavailable)
}

func TestWithReplicasCounts(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	host, port, _ := strings.Cut(s.Primary.Addr(), ":")
	testredis.New(t, "--replicaof", host, port)
	both := warm(t, d.Access(), leasehold.WithReplicas(2))
	require.NoError(t, s.Replica.Freeze())

	assert.ErrorIs(t, try(t, mutex, both, "a"), leasehold.ErrUnavailable)
	take(t, mutex, d.Access().Client(t), "b")
}

func TestAcknowledgementAddsNoRoundTrip(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	primary := d.Shard("").Primary
	access, links := d.Access().Linked(t, primary)
	c := warm(t, access)
	// A slow moment adds a check of the hold or a new connection, so the least counts.
	var trips, waits []int
	for range 20 {
		before, waited := links[primary].Stats().RoundTrips, calls(primary, "wait")
		require.NoError(t, c.Mutex("a").Do(t.Context(), rig.Patience, leasehold.AutoRenew, func(context.Context) error { return nil }))
		trips = append(trips, int(links[primary].Stats().RoundTrips-before))
		waits = append(waits, calls(primary, "wait")-waited)
	}
	assert.Equal(t, 2, slices.Min(trips))
	assert.Equal(t, 1, slices.Min(waits))
}

// The ways in which a hosted service withholds a command.
var denials = map[string]func(t *testing.T, command string) (rig.Shard, rig.Access){
	"by ACL": func(t *testing.T, command string) (rig.Shard, rig.Access) {
		p := testredis.NewPair(t)
		rig.Do(t, p.Primary, "acl", "setuser", "app", "on", ">secret", "~*", "&*", "+@all", "-"+command)
		a := rig.Direct(p.Primary)
		a.Username, a.Password = "app", "secret"
		return rig.Shard{Primary: p.Primary, Replica: p.Replica}, a
	},
	"by renaming": func(t *testing.T, command string) (rig.Shard, rig.Access) {
		primary := testredis.New(t, "--rename-command", command, "hidden")
		host, port, _ := strings.Cut(primary.Addr(), ":")
		replica := testredis.New(t, "--replicaof", host, port)
		rig.Do(t, primary, "set", "k", "v")
		rig.Await(t, "the first copy", func() error { return rig.Admin(replica).Get(t.Context(), "k").Err() })
		rig.Do(t, primary, "del", "k")
		rig.Await(t, "the stream", func() error { return rig.Want(rig.Admin(replica).Exists(t.Context(), "k").Val() == 0, "k") })
		return rig.Shard{Primary: primary, Replica: replica}, rig.Direct(primary)
	},
}

func onEachDenial(t *testing.T, command string, test func(*testing.T, rig.Shard, rig.Access)) {
	t.Parallel()
	for name, start := range denials {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, access := start(t, command)
			test(t, s, access)
		})
	}
}

// cycle takes and releases every kind of lock, over several looks at the replicas.
func cycle(t *testing.T, c *leasehold.Client) {
	t.Helper()
	for _, k := range kinds {
		require.NoError(t, take(t, k.hold, c, k.name).Unlock())
		time.Sleep(50 * time.Millisecond)
	}
}

func TestInfoDenied(t *testing.T) {
	onEachDenial(t, "info", func(t *testing.T, s rig.Shard, access rig.Access) {
		var usualLog, strictLog journal
		usual := access.Client(t, usualLog.option())
		strict := access.Client(t, strictLog.option(), leasehold.WithReplicas(1))
		cycle(t, usual)
		cycle(t, strict)

		require.NoError(t, s.Replica.Freeze())
		assert.ErrorIs(t, try(t, mutex, usual, "a"), leasehold.ErrUnavailable, "the replica is known by its acknowledgements")
		assert.ErrorIs(t, try(t, mutex, strict, "b"), leasehold.ErrUnavailable)
		awaitNoLocks(t, s.Primary)
		require.NoError(t, usual.Close())
		require.NoError(t, strict.Close())
		assert.Equal(t, 1, strings.Count(usualLog.String(), "\n"), usualLog.String())
		assert.Contains(t, usualLog.String(), "INFO is denied")
		assert.Empty(t, strictLog.String(), "WithReplicas(1) needs no INFO")
	})
}

func TestWaitDenied(t *testing.T) {
	onEachDenial(t, "wait", func(t *testing.T, s rig.Shard, access rig.Access) {
		var usualLog, offLog journal
		usual := access.Client(t, usualLog.option())
		off := access.Client(t, offLog.option(), leasehold.WithReplicas(0))
		cycle(t, usual)
		cycle(t, off)
		require.NoError(t, usual.Close())
		require.NoError(t, off.Close())
		assert.Equal(t, 1, strings.Count(usualLog.String(), "\n"), usualLog.String())
		assert.Contains(t, usualLog.String(), "WAIT is denied")
		assert.Empty(t, offLog.String())

		// Waiting cannot mend it, so even a call that would wait for ever ends.
		w := wait(t, mutex, access.Client(t, leasehold.WithReplicas(1)), "a")
		receive(t, "the call to fail", w.done)
		assert.ErrorIs(t, w.err, leasehold.ErrUnavailable)
		assert.ErrorContains(t, w.err, "WAIT")
		awaitNoLocks(t, s.Primary)
	})
}

func TestInfoAndWaitDeniedWithoutReplicas(t *testing.T) {
	t.Parallel()
	s := testredis.New(t)
	rig.Do(t, s, "acl", "setuser", "default", "-info", "-wait")
	var log journal
	c := rig.Direct(s).Client(t, log.option())
	cycle(t, c)
	require.NoError(t, c.Close())
	assert.Equal(t, 1, strings.Count(log.String(), "INFO is denied"), log.String())
	assert.Equal(t, 1, strings.Count(log.String(), "WAIT is denied"), log.String())
}
