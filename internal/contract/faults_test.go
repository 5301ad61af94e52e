package contract

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// linkable has both ways of waiting, on servers that a link can stand before.
var linkable = []topology{onMiniredis, onRedis, onRedisson}

// faulty returns the lock under test behind a link, on a Client that has reached Redis.
func (s scene) faulty(opts ...leasehold.Option) (subject, *faultlink.Link) {
	c, link := s.linked(opts...)
	s.named(c, "warm-up").isFree()
	return s.lock(c), link
}

// sever breaks a link's connections and lets no new one in, until Resume.
func sever(link *faultlink.Link) {
	link.Refuse()
	link.Cut()
}

// outages are the ways in which Redis stops answering.
var outages = map[string]func(*faultlink.Link){
	"refused": sever,
	"silent":  func(link *faultlink.Link) { link.Silence(faultlink.Both) },
}

// inEachOutage is contract, once for each of the outages.
func inEachOutage(t *testing.T, kinds []lockKind, topologies []topology, test func(t *testing.T, s scene, outage func(*faultlink.Link))) {
	t.Parallel()
	for name, outage := range outages {
		runScenes(t, "/"+name, kinds, topologies, func(t *testing.T, s scene) { test(t, s, outage) })
	}
}

// drops are the ways in which one exchange is lost with its connection.
var drops = []func(*faultlink.Link, faultlink.Match) *faultlink.Rule{
	(*faultlink.Link).DropReply, (*faultlink.Link).DropRequest,
}

func TestADroppedExchangeTakesEffectOnce(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		for _, drop := range drops {
			losing := func(op string, call func()) {
				rule := drop(link, sends(op))
				call()
				receive(t, rule.Fired())
			}
			var (
				ctx          context.Context
				outer, inner *leasehold.Hold
			)
			losing("take", func() { ctx, outer = a.hold(longLease) })
			a.hasDepths("1")
			if s.kind != asPermit {
				losing("depth", func() { _, inner = a.holdIn(ctx, longLease) })
				a.hasDepths("2")
				losing("depth", func() { a.release(inner) })
				a.hasDepths("1")
			}
			losing("release", func() { a.release(outer) })
			s.rival().isFree()
		}
		assert.Empty(t, s.logs.String())
	})
}

func TestADroppedReplyLeavesOnePlaceInTheQueue(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty()
		b := s.rival()
		_, h := b.hold(longLease)
		rule := link.DropReply(sends("take"))
		waiter := a.queue()
		receive(t, rule.Fired())
		inTurn(t, h, waiter)
		b.isFree()
	})
}

func TestAReleaseThatNeverArrivesLapsesWithTheLease(t *testing.T) {
	inEachOutage(t, allKindsAndMany, linkable, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		const timeout = time.Second
		const lease = 2 * shortLease
		a, link := s.faulty(leasehold.WithLease(lease), leasehold.WithTimeout(timeout))
		ctx, h := a.hold(leasehold.AutoRenew)
		outage(link)
		began := time.Now()
		requireOnly(t, a.Unlock(h), leasehold.ErrUnavailable)
		assert.Less(t, time.Since(began), timeout+leeway)
		assert.Contains(t, s.logs.String(), "unlock failed")
		require.Error(t, ctx.Err())

		link.Cut()
		link.Resume()
		assert.Less(t, s.rival().enter().ended.Sub(began), lease+leeway)
	})
}

func TestAGrantThatLandsAfterItsCallerLeftIsPassedOn(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		b := s.rival()
		atBest(t, 300*time.Millisecond, func() time.Duration {
			reply := link.HoldReply(sends("take"))
			ctx, cancel := context.WithCancel(t.Context())
			call := a.start(ctx, 0, longLease)
			receive(t, reply.Fired())
			next := b.queue()
			cancelled := time.Now()
			cancel()
			call.failed(context.Canceled)
			reply.Release()
			next.granted().release()
			return next.ended.Sub(cancelled)
		})
	})
}

func TestAGrantIsGivenBackAfterALongOutage(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		const timeout = time.Second
		a, link := s.faulty(leasehold.WithTimeout(timeout))
		reply := link.HoldReply(sends("take"))
		ctx, cancel := context.WithCancel(t.Context())
		call := a.start(ctx, 0, longLease)
		receive(t, reply.Fired())
		sever(link)
		cancel()
		receive(t, call.done)
		time.Sleep(timeout * 5 / 2)
		link.Resume()
		s.rival().enter()
	})
}

func TestAnOutageWithinOneAttemptLeavesTheLeaseWhole(t *testing.T) {
	contract(t, allKinds, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty(withPatience, leasehold.WithLease(longLease))
		sever(link)
		call := a.start(t.Context(), 0, longLease)
		time.Sleep(3 * time.Second)
		resumed := time.Now()
		link.Resume()
		// The margin is 1% and 51 ms, and go-redis may have been dialling for a while.
		margin := longLease/100 + leeway
		assert.Greater(t, call.granted().hold.Until().Sub(resumed), longLease-margin)
	})
}

func TestAShareWhoseLeaseIsGoneBesideALivingOneIsLost(t *testing.T) {
	contract(t, []lockKind{asReader}, queuedTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		lapse := func() (context.Context, *leasehold.Hold) {
			before := a.owners()
			ctx, h := a.hold(longLease)
			for owner := range a.owners() {
				if before[owner] == "" {
					require.NoError(t, s.rdb.Del(t.Context(), a.keys[0]+":"+owner).Err())
				}
			}
			return ctx, h
		}
		_, living := a.hold(longLease / 2)
		_, h := lapse()
		requireOnly(t, a.Unlock(h), leasehold.ErrLost)
		ctx, _ := lapse()
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		a.release(living)
	})
}

func TestALongShareThatLeavesTakesItsTimeWithIt(t *testing.T) {
	contract(t, []lockKind{asReader}, queuedTopologies, func(_ *testing.T, s scene) {
		a := s.lock(s.client())
		_, long := a.hold(24 * time.Hour)
		since := time.Now()
		_, brief := a.hold(longLease)
		a.release(long)
		assert.InDelta(s.t, longLease, a.ttl(), float64(time.Since(since)+leeway))
		a.release(brief)
	})
}

func TestReentryRidesOutAnOutage(t *testing.T) {
	contract(t, reentrantKinds, oneServer, func(_ *testing.T, s scene) {
		const timeout = time.Second
		a, link := s.faulty(leasehold.WithTimeout(timeout), leasehold.WithLease(longLease))
		ctx, _ := a.hold(longLease)
		sever(link)
		inner := a.start(ctx, leasehold.Forever, leasehold.AutoRenew)
		time.Sleep(timeout * 5 / 2)
		inner.stillWaits()
		link.Resume()
		inner.granted()
		a.hasDepths("2")
	})
}

func TestCloseJustAfterAHandOffLeavesTheWholeLease(t *testing.T) {
	contract(t, exclusiveKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c)
		_, h := s.rival().hold(longLease)
		waiter := a.queueIn(t.Context(), longLease)
		require.NoError(t, h.Unlock())
		waiter.granted()
		require.NoError(t, c.Close())
		assert.Greater(t, a.ttl(), longLease/2)
	})
}

func TestAGrantThatCannotBeGivenBackIsNeverRenewed(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty(leasehold.WithLease(2*shortLease), leasehold.WithTimeout(time.Second))
		for range 100 {
			link.DropRequest(sends("release"))
		}
		reply := link.HoldReply(sends("take"))
		ctx, cancel := context.WithCancel(t.Context())
		call := a.start(ctx, 0, leasehold.AutoRenew)
		receive(t, reply.Fired())
		cancel()
		call.failed(context.Canceled)
		renewals := countOps(link, "renew")
		reply.Release()

		assert.GreaterOrEqual(t, s.rival().enter().ended.Sub(call.began), 2*shortLease-time.Millisecond)
		assert.Zero(t, renewals.Load())
	})
}

func TestAGrantThatOutlastsItsLeaseGivesNoHold(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty(withPatience)
		reply := link.HoldReply(sends("take"))
		call := a.start(t.Context(), 0, 200*time.Millisecond)
		receive(t, reply.Fired())
		next := s.rival().enter()
		reply.Release()
		receive(t, call.done)
		require.Error(t, call.err)
		require.Nil(t, call.hold)
		next.release()
	})
}

// arrive lets a held request reach Redis, and returns once it has run.
func arrive(t *testing.T, late *faultlink.Rule) {
	t.Helper()
	late.Release()
	receive(t, late.Answered())
}

func TestALateAcquireBringsNoLockBack(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		late, release := link.HoldRequest(sends("take")), link.HoldReply(sends("release"))
		_ = a.fails(t.Context(), 0, longLease, leasehold.ErrUnavailable)
		arrive(t, release)
		eventually(t, "each name has its tombstone", func() bool { return len(s.storedKeys()) >= len(a.keys) })

		arrive(t, late)
		s.rival().isFree()
		for _, key := range s.storedKeys() {
			assert.InDelta(t, time.Minute, s.rdb.PTTL(t.Context(), key).Val(), float64(patience), key)
		}
	})
}

func TestALateRenewalShortensNothingAndBringsNoLockBack(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		const lease = 4 * shortLease // half of it is spent on the two that are held
		a, link := s.faulty(leasehold.WithLease(lease))
		renewal := sends(fmt.Sprint("renew ", lease.Milliseconds()))
		first, second := link.HoldRequest(renewal), link.HoldRequest(renewal)
		_, h := a.hold(leasehold.AutoRenew)
		receive(t, second.Fired())

		require.NoError(t, h.Extend(t.Context(), longLease))
		arrive(t, first)
		assert.Greater(t, a.ttl(), longLease-patience)

		a.release(h)
		arrive(t, second)
		assert.Empty(t, s.storedKeys())
	})
}

func TestALateReleaseFreesNoSuccessor(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		_, h := a.hold(shortLease)
		late := link.HoldRequest(sends("release"))
		requireOnly(t, a.Unlock(h), leasehold.ErrUnavailable)

		successor := a.enter()
		arrive(t, late)
		s.rival().isBusy()
		successor.release()
	})
}

func TestALateReentryLeavesTheDepthAlone(t *testing.T) {
	contract(t, append([]lockKind{asMany}, reentrantKinds...), linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		ctx, h := a.hold(longLease)
		// A record that was left for later is written with the same verb.
		for _, key := range a.keys {
			eventually(t, "the holder has its record", func() bool {
				return s.rdb.Exists(t.Context(), key+":"+s.rdb.HKeys(t.Context(), key).Val()[0]).Val() == 1 || !s.queued()
			})
		}
		late, undo := link.HoldRequest(sends("depth")), link.HoldReply(sends("depth"))
		_ = a.fails(ctx, 0, leasehold.AutoRenew, leasehold.ErrUnavailable)
		arrive(t, undo)

		arrive(t, late)
		a.hasDepths("1")
		a.release(h)
		s.rival().isFree()
	})
}

func TestForceUnlockIsSentOnce(t *testing.T) {
	contract(t, overseerKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty()
		b := s.rival()
		b.hold(longLease)
		next := b.queue()
		link.DropReply(sends("force"))
		_, err := a.locker.(overseer).ForceUnlock(t.Context())
		requireOnly(t, err, leasehold.ErrUnavailable)
		next.granted().release()
	})
}

func TestCallsReturnOnTimeInAnOutage(t *testing.T) {
	inEachOutage(t, allKinds, oneServer, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		a, link := s.faulty()
		outage(link)
		atBest(t, 300*time.Millisecond, func() time.Duration {
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			began := time.Now()
			_ = a.fails(ctx, leasehold.Forever, longLease, context.DeadlineExceeded)
			return time.Since(began)
		})
		// The first attempt has the default timeout, however short the wait.
		atBest(t, 2300*time.Millisecond, func() time.Duration {
			began := time.Now()
			assert.ErrorContains(t, a.fails(t.Context(), time.Millisecond, longLease, leasehold.ErrUnavailable), lockName)
			assert.Greater(t, time.Since(began), 1700*time.Millisecond)
			return time.Since(began)
		})
	})
}

func TestASlowFirstAnswerCountsHoweverShortTheWait(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty()
		link.SetLatency(200 * time.Millisecond)
		began := time.Now()
		call := a.start(t.Context(), time.Millisecond, longLease).granted()
		assert.Greater(t, call.ended.Sub(began), 200*time.Millisecond)
	})
}

func TestTheDeadlineCountsFromWhenTheRequestWasSent(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		const lease = 10 * time.Second
		a, link := s.faulty()
		reply := link.HoldReply(sends("take"))
		call := a.start(t.Context(), 0, lease)
		receive(t, reply.Fired())
		answered := time.Now()
		time.Sleep(300 * time.Millisecond)
		reply.Release()
		assert.WithinRange(t, call.granted().hold.Until(), call.began.Add(lease-lease/50), answered.Add(lease-lease/100))
	})
}

func TestAWaitThatRunsOutInAnOutageIsNotBusy(t *testing.T) {
	inEachOutage(t, layoutKinds, linkable, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		const wait = 4 * time.Second
		a, link := s.faulty()
		s.rival().hold(longLease)
		call := a.start(t.Context(), wait, longLease)
		receive(t, call.waits)
		outage(link)
		assert.WithinRange(t, call.failed(leasehold.ErrUnavailable).ended, call.began.Add(wait), call.began.Add(wait+leeway))
	})
}

func TestAWaitThatRunsOutAfterAnOutageIsBusy(t *testing.T) {
	contract(t, layoutKinds, linkable, func(t *testing.T, s scene) {
		a, link := s.faulty()
		s.rival().hold(longLease)
		sever(link)
		call := a.start(t.Context(), 5*time.Second, longLease)
		receive(t, call.waits)
		link.Resume()
		call.failed(leasehold.ErrBusy)
	})
}

func TestAWaiterRidesOutAnOutageLongerThanItsPlace(t *testing.T) {
	inEachOutage(t, layoutKinds, linkable, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		a, link := s.faulty()
		_, h := s.rival().hold(longLease)
		waiter := a.queue()
		outage(link)
		time.Sleep(placeLease + 500*time.Millisecond)
		link.Resume()
		inTurn(t, h, waiter)
	})
}

func TestAHolderCutOffIsToldAndTheNextEnters(t *testing.T) {
	inEachOutage(t, allKindsAndMany, linkable, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		a, link := s.faulty(withShortLease)
		ctx, h := a.hold(leasehold.AutoRenew)
		first := h.Until()
		eventually(t, "the hold is renewed", func() bool { return h.Until().After(first) })
		outage(link)

		next := s.rival().enter()
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		link.Resume()
		requireOnly(t, a.Unlock(h), leasehold.ErrLost)
		next.release()
	})
}

func TestAHoldSurvivesRenewalsThatFailForHalfALease(t *testing.T) {
	inEachOutage(t, layoutKinds, oneServer, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		const lease = 2 * shortLease
		a, link := s.faulty(leasehold.WithLease(lease))
		ctx, h := a.hold(leasehold.AutoRenew)
		outage(link)
		time.Sleep(lease / 2)
		link.Cut()
		link.Resume()
		outlasts(t, ctx, h, 5*lease-lease/2)
		s.rival().isBusy()
		a.release(h)
	})
}

func TestARenewalStuckOnOneConnectionGoesOutOnAnother(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		const lease = 2 * shortLease
		// The timeout would free the renewal too, and must not be what does.
		a, link := s.faulty(leasehold.WithLease(lease), withPatience)
		stuck := link.HoldRequest(sends("renew"))
		ctx, h := a.hold(leasehold.AutoRenew)
		receive(t, stuck.Fired())
		outlasts(t, ctx, h, lease)
		stuck.Release()
	})
}

func TestAReleaseThatTheWaiterCannotHearStillLetsItIn(t *testing.T) {
	contract(t, layoutKinds, linkable, func(t *testing.T, s scene) {
		b := s.rival()
		for _, reconnecting := range []bool{false, true} {
			atBest(t, 300*time.Millisecond, func() time.Duration {
				a, link := s.faulty()
				_, h := b.hold(longLease)
				subscribe := link.HoldRequest(faultlink.Contains("subscribe"))
				waiter := a.queue()
				receive(t, subscribe.Fired())
				if reconnecting {
					arrive(t, subscribe)
					subscribe = link.HoldRequest(faultlink.Contains("subscribe"))
					link.Cut()
					receive(t, subscribe.Fired())
				}
				defer subscribe.Release()
				released := time.Now()
				inTurn(t, h, waiter)
				return waiter.ended.Sub(released)
			})
		}
	})
}

func TestAWaiterIsNotKeptOutByItsOwnUnansweredGrant(t *testing.T) {
	contract(t, allKindsAndMany, linkable, func(t *testing.T, s scene) {
		const timeout = time.Second
		a, link := s.faulty(leasehold.WithTimeout(timeout))
		reply := link.HoldReply(sends("take"))
		call := a.start(t.Context(), leasehold.Forever, longLease)
		receive(t, reply.Fired())
		sever(link)
		time.Sleep(timeout * 5 / 2) // by when a release would have given up too
		link.Resume()

		call.granted().release()
		s.rival().isFree()
	})
}
