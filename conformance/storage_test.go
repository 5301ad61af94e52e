package conformance

import (
	"context"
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

func TestRestartWithAppendOnlyKeepsHoldsAndWaiters(t *testing.T) {
	t.Parallel()
	s := testredis.New(t, "--appendonly", "yes", "--appendfsync", "always")
	contests := contendInQueue(t, "", rig.Direct(s).Client(t), rig.Direct(s).Client(t))
	require.NoError(t, s.Restart())
	awaitRenewal(t, defaultLease, contests)
	handOff(t, contests)
}

func TestHolderIsToldWhenTheServerDropsItsLock(t *testing.T) {
	t.Parallel()
	for name, drop := range map[string]func(*testing.T, *testredis.Server){
		"restart without persistence": func(t *testing.T, s *testredis.Server) { require.NoError(t, s.Restart()) },
		// Every key of a lock has a TTL, so a volatile policy takes it first.
		"eviction": func(t *testing.T, s *testredis.Server) {
			rig.Do(t, s, "config", "set", "maxmemory-policy", "volatile-lru")
			rig.Do(t, s, "config", "set", "maxmemory", "8mb")
			for i := 0; rig.Admin(s).Set(t.Context(), strconv.Itoa(i), strings.Repeat("x", 1<<18), 0).Err() == nil; i++ {
				require.Less(t, i, 100, "the server never fills up")
			}
			rig.Do(t, s, "config", "set", "maxmemory", "0")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := testredis.New(t)
			c := rig.Direct(s).Client(t, leasehold.WithLease(time.Hour))
			ctx, old, err := fenced(t.Context(), c, "a", rig.Patience)
			require.NoError(t, err)
			drop(t, s)
			receive(t, "the hold to end", ctx.Done())
			assert.ErrorIs(t, context.Cause(ctx), leasehold.ErrLost)
			assert.Greater(t, take(t, fenced, c, "a").Token(), old.Token())
		})
	}
}

func TestFullServerKeepsItsHolds(t *testing.T) {
	t.Parallel()
	const lease = 6 * time.Second
	s := testredis.New(t, "--maxmemory-policy", "noeviction")
	c := rig.Direct(s).Client(t, leasehold.WithLease(lease))
	var held []contest
	for _, k := range kinds {
		held = append(held, contest{name: k.name, hold: take(t, k.hold, c, k.name)})
	}
	rig.Do(t, s, "config", "set", "maxmemory", "1")
	err := try(t, mutex, rig.Direct(s).Client(t), "new")
	assert.ErrorIs(t, err, leasehold.ErrUnavailable)
	assert.ErrorContains(t, err, "OOM")
	awaitRenewal(t, lease, held)
	for _, c := range held {
		assert.NoError(t, c.hold.Unlock())
	}
	awaitNoLocks(t, s)
}

func TestScriptFlushGoesUnnoticed(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		const lease = 9 * time.Second
		contests := contendInQueue(t, "", d.Access().Client(t, inOneSlot, leasehold.WithLease(lease)), d.Access().Client(t, inOneSlot))
		primary := d.Shard(oneSlot).Primary
		rig.Do(t, primary, "script", "flush")
		awaitRenewal(t, lease, contests)
		rig.Do(t, primary, "script", "flush")
		handOff(t, contests)
	})
}
