package conformance

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

// replace kills the primary once its replica has everything, and promotes that.
func replace(t *testing.T, d *rig.Pair) (promoted time.Time) {
	s := d.Shard("")
	require.NoError(t, s.Primary.AwaitReplica())
	s.Primary.Kill()
	promoted = time.Now()
	d.Promote(s)
	return promoted
}

func TestCallWithNoWaitWaitsOutAGrace(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]func(*testing.T, *rig.Pair){
		"the old primary was used":   func(t *testing.T, d *rig.Pair) { warm(t, d.Access()) },
		"the old primary was unused": func(*testing.T, *rig.Pair) {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := rig.NewPair(t)
			before(t, d)
			promoted := replace(t, d)
			rig.Do(t, d.Shard("").Primary, "config", "resetstat")
			c := d.Access().Client(t, defaultTimeout)
			each(kinds, func(k kind) {
				assert.NoError(t, try(t, k.hold, c, k.name))
				assert.GreaterOrEqual(t, time.Since(promoted), grace, k.name)
			})
			assert.Less(t, time.Since(promoted), failoverDelay)
			assertPrompt(t, d.Access().Client(t), "after the grace")
		})
	}
}

func TestGraceHoldsUpOnlyGrants(t *testing.T) {
	onEachLayout(t, []layout{{rig.Plain, 1}}, func(t *testing.T, s site) {
		holder, rival := s.client(), s.client()
		contests := contendInQueue(t, "", holder, rival)
		promoted := replace(t, s.parts[0].(*rig.Pair))

		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		_, _, err := mutex(ctx, rival, "impatient", 0)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		for _, c := range contests {
			assert.NoError(t, c.hold.Extend(t.Context(), time.Minute))
			assert.NoError(t, c.hold.Unlock())
		}
		assert.Less(t, time.Since(promoted), grace)

		each(contests, func(c contest) {
			<-c.waiter.done
			assert.GreaterOrEqual(t, time.Since(promoted), grace, "%s was handed off in the grace", c.name)
		})
		for _, c := range contests {
			assert.NoError(t, c.waiter.entered(t).Unlock())
		}
	})
}

// A strict Client's rivals may be ones that rely on the grace.
func TestWithReplicasHonoursAGrace(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	d.AddSpare()
	warm(t, d.Access())
	old, promoted := d.Shard(""), replace(t, d)
	require.NoError(t, old.Primary.Restart())
	d.Settle()
	assert.NoError(t, try(t, mutex, d.Access().Client(t, strict), "a"))
	assert.GreaterOrEqual(t, time.Since(promoted), grace)
}

func TestWithNoReplicasKnowsNoGraceAndNoRecord(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	var log journal
	off := []leasehold.Option{leasehold.WithReplicas(0), log.option()}
	warm(t, d.Access(), off...)
	replace(t, d)
	assertPrompt(t, d.Access().Client(t, off...), "a")
	assert.Empty(t, records(t, d.Shard("").Primary))
	assert.Empty(t, log.String())
}

func TestWritableReplicaGrantsNothing(t *testing.T) {
	t.Parallel()
	replica := rig.NewPair(t).Shard("").Replica
	rig.Do(t, replica, "config", "set", "replica-read-only", "no")
	c := rig.Direct(replica).Client(t)
	each(kinds, func(k kind) {
		assert.ErrorIs(t, try(t, k.hold, c, k.name), leasehold.ErrUnavailable, k.name)
	})
}
