package conformance

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// These tests have a Client meet a primary that has been replaced, each in one
// particular order. takeover_test.go has the same under load.

// assertOneHolder has each Client ask for one lock in turn, and checks that no
// earlier hold is alive when the last Client gets it. That one must succeed.
func assertOneHolder(t *testing.T, name string, clients ...*leasehold.Client) {
	t.Helper()
	var earlier []*leasehold.Hold
	for _, c := range clients[:len(clients)-1] {
		_, h, err := fenced(t.Context(), c, name, 0)
		if err == nil {
			earlier = append(earlier, h)
		} else {
			assert.ErrorIs(t, err, leasehold.ErrUnavailable)
		}
	}
	last := take(t, fenced, clients[len(clients)-1], name)
	for _, h := range earlier {
		assert.ErrorIs(t, h.Err(), leasehold.ErrLost, "there are two holders")
		assert.Greater(t, last.Token(), h.Token())
	}
}

// After SENTINEL FAILOVER the sentinels name the old primary for about a second
// more, and a process that starts then has never seen its replica.
func TestNewClientOnADeposedPrimary(t *testing.T) {
	onEachLayout(t, withOneAndTwo(rig.Sentinel), func(t *testing.T, s site) {
		w, old := s.parts[0].(*rig.Watched), s.shards()[0]
		warm(t, w.Access(), inOneSlot)
		w.Depose(old)
		assertOneHolder(t, "a", rig.Direct(old.Primary).Client(t, inOneSlot), rig.Direct(successor(old)).Client(t, inOneSlot))
	})
}

func successor(s rig.Shard) *testredis.Server {
	if rig.IsPrimary(s.Replica) {
		return s.Replica
	}
	return s.Spare
}

func TestClientThatMeetsTheNewPrimaryAndThenTheOld(t *testing.T) {
	onEachLayout(t, []layout{{rig.Plain, 1}}, func(t *testing.T, s site) {
		old := s.shards()[0]
		access, addresses := s.access()
		c := warm(t, access, inOneSlot)
		s.parts[0].Promote(old)
		addresses[0].Cut()
		require.NoError(t, take(t, mutex, c, "warm").Unlock())

		addresses[0].Retarget(old.Primary.Addr())
		addresses[0].Cut()
		assertOneHolder(t, "a", c, s.client())
	})
}

// The Client has never seen the replica, and its connection still leads to the old primary.
func TestReplicaThatComesAndTakesOverWhileAClientPauses(t *testing.T) {
	t.Parallel()
	primary := testredis.New(t)
	access, addresses := rig.Direct(primary).Linked(t, primary)
	c := warm(t, access)
	replica := replicaOf(t, primary)
	require.NoError(t, primary.AwaitReplica())
	warm(t, rig.Direct(primary)) // another process, which does see it
	rig.Do(t, replica, "replicaof", "no", "one")
	addresses[primary].Retarget(replica.Addr())
	awaitInfo(t, primary, "connected_slaves", "0")
	assertOneHolder(t, "a", c, rig.Direct(replica).Client(t))
}

func TestPrimaryWhoseReplicaHasLeft(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	usual, demanding := warm(t, d.Access()), warm(t, d.Access(), strict)
	s.Replica.Kill()
	awaitInfo(t, s.Primary, "connected_slaves", "0")

	assertPrompt(t, usual, "a")
	assertPrompt(t, d.Access().Client(t), "a")
	assert.ErrorIs(t, try(t, mutex, demanding, "b"), leasehold.ErrUnavailable)
	assert.ErrorIs(t, try(t, mutex, d.Access().Client(t, strict), "c"), leasehold.ErrUnavailable)
}

// Each primary keeps its record in a slot of its own, whichever lock is asked for.
func TestNewClientOnAClusterWithoutItsReplicas(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	access := admit(t, d.Access(), clusterACL(t), d.Nodes()...)
	everywhere := func(c *leasehold.Client) {
		for i := range 30 {
			assertPrompt(t, c, strconv.Itoa(i))
		}
	}
	everywhere(access.Client(t))
	for _, s := range d.Shards() {
		assert.NotEmpty(t, records(t, s.Primary))
		s.Replica.Kill()
		awaitInfo(t, s.Primary, "connected_slaves", "0")
	}
	everywhere(access.Client(t))
	assertNothingDenied(t, d.Primaries...)
}

// The rest are cases that only WithReplicas covers: the Client is wired for good
// to the old primary, or that cannot hear of a takeover.

func TestWithReplicasADeposedPrimaryGrantsNothing(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		s := d.Shard(oneSlot)
		others := without(d.Servers(), s.Primary)
		idle, strandIdle, _ := cutOff(t, d.Access(), d.Servers(), others, strict)
		holder, strandHolder, _ := cutOff(t, d.Access(), d.Servers(), others, strict, leasehold.WithLease(6*time.Second))
		require.NoError(t, take(t, mutex, idle, "warm").Unlock())
		old := take(t, fenced, holder, "held")
		strandIdle()
		strandHolder()
		if c, ok := d.(*rig.Sharded); ok {
			c.Isolate(s) // or it would hear of its successor at once
		}
		d.Promote(s)
		require.True(t, rig.IsPrimary(s.Primary))

		each(kinds, func(k kind) {
			assert.ErrorIs(t, try(t, k.hold, idle, k.name), leasehold.ErrUnavailable, k.name)
		})
		next := take(t, fenced, d.Access().Client(t, inOneSlot), "held")
		assert.ErrorIs(t, old.Err(), leasehold.ErrLost)
		assert.Greater(t, next.Token(), old.Token())
	})
}

// Cut off from the cluster bus, the old primary serves for a node timeout more.
func TestWithReplicasANewClientOnADeposedClusterPrimary(t *testing.T) {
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
	awaitInfo(t, s.Primary, "connected_slaves", "0")
	take(t, mutex, rig.Access{Topology: rig.Cluster, Addrs: []string{s.Replica.Addr()}}.Client(t, inOneSlot), "a")

	err := try(t, mutex, old.Client(t, inOneSlot, strict), "a")
	assert.ErrorIs(t, err, leasehold.ErrUnavailable)
	assert.ErrorContains(t, err, "not acknowledged")
}

func TestWithReplicasADeposedPrimaryThatRestartsGrantsNothing(t *testing.T) {
	t.Parallel()
	for name, saves := range map[string]bool{"empty": false, "from a snapshot": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := rig.NewPair(t)
			s, c := d.Shard(""), warm(t, d.Access(), strict)
			if saves {
				rig.Await(t, "a snapshot", func() error { return rig.Admin(s.Primary).Save(t.Context()).Err() })
			}
			s.Primary.Kill()
			d.Promote(s)
			require.NoError(t, s.Primary.Restart())
			assert.ErrorIs(t, try(t, mutex, c, "a"), leasehold.ErrUnavailable)
		})
	}
}
