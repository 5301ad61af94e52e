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
	replicaOf(t, s.Primary)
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
		replica := replicaOf(t, primary)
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
