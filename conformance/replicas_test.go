package conformance

import (
	"context"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

// strict counts a grant or a renewal only once a replica has acknowledged it.
var strict = leasehold.WithReplicas(1)

func TestWithReplicasAStalledReplicaRefusesGrants(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		s := d.Shard(oneSlot)
		clients := []*leasehold.Client{warm(t, d.Access(), inOneSlot, strict), d.Access().Client(t, inOneSlot, strict)}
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
		s, a := d.Shard(oneSlot), d.Access().Client(t, inOneSlot, strict, leasehold.WithLease(time.Hour))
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
	a := d.Access().Client(t, strict, leasehold.WithLease(5*time.Second))
	long := take(t, mutex, d.Access().Client(t, strict), "long")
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

func TestWithReplicasAHandOffWaitsForTheReplica(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	contests := contendInQueue(t, "", d.Access().Client(t, strict), d.Access().Client(t, strict))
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

func TestWithReplicasCounts(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	replicaOf(t, s.Primary)
	both := warm(t, d.Access(), leasehold.WithReplicas(2))
	require.NoError(t, s.Replica.Freeze())

	assert.ErrorIs(t, try(t, mutex, both, "a"), leasehold.ErrUnavailable)
	take(t, mutex, d.Access().Client(t, strict), "b")
}

func TestReplicaAddsNoRoundTrip(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	primary := d.Shard("").Primary
	for wantWaits, opts := range [][]leasehold.Option{nil, {strict}} {
		access, links := d.Access().Linked(t, primary)
		c := warm(t, access, opts...)
		// A slow moment adds a check of the hold or a new connection, so the least counts.
		var trips, waits []int
		for range 20 {
			before, waited := links[primary].Stats().RoundTrips, calls(primary, "wait")
			require.NoError(t, c.Mutex("a").Do(t.Context(), rig.Patience, leasehold.AutoRenew, func(context.Context) error { return nil }))
			trips = append(trips, int(links[primary].Stats().RoundTrips-before))
			waits = append(waits, calls(primary, "wait")-waited)
		}
		assert.Equal(t, 2, slices.Min(trips))
		assert.Equal(t, wantWaits, slices.Min(waits))
	}
}

// These calls have no holder to tell of a loss, so they wait for the replica, briefly.
var callsThatWait = map[string]func(t *testing.T, c *leasehold.Client, name string) error{
	"MinHold": func(t *testing.T, c *leasehold.Client, name string) error {
		return c.Mutex(name, leasehold.MinHold(10*time.Millisecond)).Do(t.Context(), time.Second, leasehold.AutoRenew, func(context.Context) error { return nil })
	},
	"hand-over": func(t *testing.T, c *leasehold.Client, name string) error {
		_, err := take(t, mutex, c, name).HandOver(t.Context())
		return err
	},
	"latch": func(t *testing.T, c *leasehold.Client, name string) error {
		_, err := c.Latch(name).TrySet(t.Context(), 1, time.Minute)
		return err
	},
}

func TestCallsThatWaitForTheReplicaGoOnWithoutIt(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s, c := d.Shard(""), warm(t, d.Access())
	for name, call := range callsThatWait {
		before := calls(s.Primary, "wait")
		require.NoError(t, call(t, c, name))
		assert.Greater(t, calls(s.Primary, "wait"), before, name)
	}
	require.NoError(t, s.Replica.Freeze())
	for name, call := range callsThatWait {
		asked := time.Now()
		assert.NoError(t, call(t, c, name+" again"))
		assert.Less(t, time.Since(asked), unnoticed, name)
	}
}
