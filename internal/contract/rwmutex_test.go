package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// onRWMutex runs test with the two sides of one RWMutex.
func onRWMutex(t *testing.T, topologies []topology, test func(t *testing.T, s scene, read, write subject)) {
	contract(t, []lockKind{asReader}, topologies, func(t *testing.T, s scene) {
		c := s.client()
		test(t, s, s.lock(c), s.exclusive().lock(c))
	})
}

func TestReadersShareAndTheWriterWaitsForTheLast(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, s scene, read, write subject) {
		_, first := read.hold(longLease)
		_, second := s.lock(s.client()).hold(longLease)
		read.hasDepths("1", "1")
		writer := write.queue()
		read.release(first)
		read.hasDepths("1")
		inTurn(t, second, writer)
		s.drains()
	})
}

func TestARunOfWaitingReadersEntersTogether(t *testing.T) {
	onRWMutex(t, allTopologies, func(_ *testing.T, s scene, read, write subject) {
		_, h := write.hold(longLease)
		other := s.lock(s.client())
		readers := []*attempt{read.queue(), other.queue(), read.queue(), other.queue(), read.queue()}
		write.release(h)
		for _, r := range readers {
			r.granted()
		}
		read.hasDepths("1", "1", "1", "1", "1")
	})
}

func TestNeitherReadersNorWritersStarve(t *testing.T) {
	onRWMutex(t, queuedTopologies, func(t *testing.T, s scene, read, write subject) {
		_, h := read.hold(longLease)
		writer := write.queue()
		read.isBusy()
		inTurn(t, h, writer, read.queue(), write.queue(), write.queue(), read.queue())
		s.drains()
	})
}

func TestReadersEnterWhenTheWriterAheadGivesUp(t *testing.T) {
	onRWMutex(t, queuedTopologies, func(t *testing.T, _ scene, read, write subject) {
		read.hold(longLease)
		ctx, cancel := context.WithCancel(t.Context())
		write.queueIn(ctx, longLease)
		reader := read.queue()
		cancel()
		reader.granted()
	})
}

func TestEachReaderHasItsOwnLease(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, s scene, read, write subject) {
		long, h := read.hold(longLease)
		brief, _ := read.hold(shortLease)
		requireOnly(t, causeOf(t, brief), leasehold.ErrLost)
		outlasts(t, long, h, 200*time.Millisecond)
		write.isBusy()
		read.release(h)
		write.enter().release()

		// The longer lease does not stay behind its reader.
		_, h = read.hold(longLease)
		read.hold(shortLease)
		read.release(h)
		write.enter().release()
		s.drains()
	})
}

func TestTheLastReadersKeysGoWithItsOwnLease(t *testing.T) {
	onRWMutex(t, oneServer, func(t *testing.T, s scene, read, _ subject) {
		_, h := read.hold(longLease)
		read.hold(shortLease)
		read.release(h)
		eventually(t, "the lock is free", func() bool {
			locked, err := read.locker.(overseer).IsLocked(t.Context())
			require.NoError(t, err)
			return !locked
		})
		s.as(asMutex).lock(s.client()).isFree()
		s.drains()
	})
}

func TestAReenteringReaderNeverWaits(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, _ scene, read, write subject) {
		ctx, outer := read.hold(longLease)
		writer := write.queue()
		_, first := read.holdIn(ctx, longLease)
		_, second := read.holdIn(ctx, longLease)
		read.hasDepths("3")
		read.release(first)
		read.release(outer)
		inTurn(t, second, writer)
	})
}

func TestRLockInsideAWriteHoldReentersTheWrite(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, s scene, read, write subject) {
		ctx, outer := write.hold(longLease)
		ctx, inner := read.holdIn(ctx, longLease)
		_, innermost := write.holdIn(ctx, longLease)
		write.hasDepths("3")
		read.isBusy()
		write.release(innermost)
		write.release(outer)
		write.isBusy()
		read.release(inner)
		assert.Empty(t, s.storedKeys())
	})
}

func TestAnUpgradeIsInvalidAtOnce(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, _ scene, read, write subject) {
		ctx, h := read.hold(longLease)
		assert.ErrorContains(t, write.fails(ctx, patience, longLease, leasehold.ErrInvalid), "upgrade")
		read.isFree()
		read.release(h)
	})
}

func TestEachSideReleasesOnlyItsOwnHolds(t *testing.T) {
	onRWMutex(t, oneServer, func(t *testing.T, _ scene, read, write subject) {
		for _, sides := range [][2]subject{{read, write}, {write, read}} {
			_, h := sides[0].hold(longLease)
			requireOnly(t, sides[1].Unlock(h), leasehold.ErrNotHeld)
			sides[0].release(h)
		}
	})
}

func TestForceUnlockFreesEveryReader(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, _ scene, read, write subject) {
		first, _ := read.hold(longLease)
		second, _ := read.hold(longLease)
		_, err := write.locker.(overseer).ForceUnlock(t.Context())
		require.NoError(t, err)
		write.hold(longLease)
		requireOnly(t, causeOf(t, first), leasehold.ErrLost)
		requireOnly(t, causeOf(t, second), leasehold.ErrLost)
	})
}

func TestReleasingTheWriteAroundAReadIsADowngrade(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, s scene, read, write subject) {
		ctx, writer := write.hold(longLease)
		ctx, reader := read.holdIn(ctx, longLease)
		otherReader := s.as(asReader).lock(s.client()).queue()
		otherWriter := s.as(asWriter).lock(s.client()).queue()

		write.release(writer)
		otherReader.granted().release()
		assert.ErrorContains(t, write.fails(ctx, 0, longLease, leasehold.ErrInvalid), "upgrade")
		_, first := read.holdIn(ctx, longLease)
		_, second := read.holdIn(ctx, longLease)
		read.hasDepths("3")
		read.release(first)
		read.release(second)
		require.NoError(t, reader.Extend(t.Context(), longLease))
		require.NoError(t, ctx.Err())
		inTurn(t, reader, otherWriter)
		s.drains()
	})
}

func TestADowngradeLetsNoQueuedWriterIn(t *testing.T) {
	onRWMutex(t, allTopologies, func(t *testing.T, s scene, _, _ subject) {
		c := s.client(withShortLease)
		ctx, writer := s.as(asWriter).lock(c).hold(leasehold.AutoRenew)
		ctx, reader := s.as(asReader).lock(c).holdIn(ctx, leasehold.AutoRenew)
		next := s.as(asWriter).lock(s.client()).queue()
		require.NoError(t, writer.Unlock())
		outlasts(t, ctx, reader, shortLease)
		inTurn(t, reader, next)
	})
}

func TestADowngradeThatIsLostOrOvertakesARenewalLosesNoHold(t *testing.T) {
	contract(t, []lockKind{asWriter}, linkable, func(t *testing.T, s scene) {
		c, link := s.linked(leasehold.WithLease(4*shortLease), leasehold.WithTimeout(time.Second))
		ctx, writer := s.lock(c).hold(leasehold.AutoRenew)
		ctx, reader := s.as(asReader).lock(c).holdIn(ctx, leasehold.AutoRenew)
		check, downgrade := link.HoldRequest(sends("renew")), link.HoldRequest(sends("depth"))
		receive(t, check.Fired())
		requireOnly(t, writer.Unlock(), leasehold.ErrUnavailable)

		s.as(asReader).lock(s.client()).enter().release()
		arrive(t, check)
		arrive(t, downgrade)
		outlasts(t, ctx, reader, 100*time.Millisecond)
		require.NoError(t, reader.Unlock())
	})
}
