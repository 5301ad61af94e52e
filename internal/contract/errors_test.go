package contract

import (
	"context"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestUnlockOfWhatIsNotHeld(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c)
		notHeld := func(err error) {
			t.Helper()
			requireOnly(t, err, leasehold.ErrNotHeld)
			assert.ErrorContains(t, err, lockName)
		}
		notHeld(a.Unlock(nil))

		_, h := a.hold(longLease)
		notHeld(s.named(c, "another").Unlock(h))
		notHeld(s.lock(s.client()).Unlock(h))
		s.lock(c).release(h)

		_, successor := a.hold(longLease)
		notHeld(a.Unlock(h))
		a.release(successor)
	})
}

func TestANilHoldHoldsNothing(t *testing.T) {
	var h *leasehold.Hold
	requireOnly(t, h.Err(), leasehold.ErrNotHeld)
	requireOnly(t, h.Unlock(), leasehold.ErrNotHeld)
	requireOnly(t, h.Extend(t.Context(), longLease), leasehold.ErrNotHeld)
	assert.Zero(t, h.Until())
	assert.Zero(t, h.Token())
}

func TestANameInUseAsAnotherKindIsInvalid(t *testing.T) {
	says := map[lockKind]string{asMutex: "as a mutex", asWriter: "as a rwmutex", asReader: "as a rwmutex", asPermit: "as a semaphore"}
	contract(t, oneNameKinds, []topology{onMiniredis, onRedis, onCluster, onRedisson}, func(t *testing.T, s scene) {
		c := s.client()
		for _, other := range oneNameKinds {
			if says[other] == says[s.kind] || !other.offeredOn(s.topology) {
				continue
			}
			a, b := s.lock(c), s.as(other).lock(c)
			ctx, h := a.hold(longLease)
			assert.ErrorContains(t, b.fails(t.Context(), patience, longLease, leasehold.ErrInvalid), says[s.kind])
			assert.ErrorContains(t, b.fails(ctx, patience, longLease, leasehold.ErrInvalid), says[s.kind])
			a.release(h)
			b.isFree()
		}
	})
}

func TestAnOutageWrapsItsCause(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		rdbs := s.connect()
		a := s.lock(s.clientOn(rdbs))
		_, h := a.hold(longLease)
		require.NoError(t, rdbs[0].Close())

		errs := []error{a.fails(t.Context(), patience, longLease, leasehold.ErrUnavailable), h.Extend(t.Context(), longLease)}
		if l, ok := a.locker.(overseer); ok {
			_, err := l.IsLocked(t.Context())
			errs = append(errs, err)
		}
		require.NoError(t, h.Err())
		for _, err := range append(errs, a.Unlock(h)) {
			requireOnly(t, err, leasehold.ErrUnavailable)
			require.ErrorIs(t, err, redis.ErrClosed)
			assert.ErrorContains(t, err, lockName)
		}
	})
}

func TestAContextsCauseIsNotTakenForTheCallsOwnOutcome(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		s.rival().hold(longLease)
		for _, cause := range []error{leasehold.ErrBusy, leasehold.ErrUnavailable, leasehold.ErrInvalid} {
			ctx, cancel := context.WithCancelCause(t.Context())
			waiter := a.queueIn(ctx, longLease)
			cancel(cause)
			waiter.failed(context.Canceled)
			_ = a.fails(ctx, leasehold.Forever, longLease, context.Canceled)
		}
	})
}
