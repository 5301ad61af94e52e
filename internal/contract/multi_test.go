package contract

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// mutexes returns the Mutex of one name, or the MultiMutex of any other number.
func (s scene) mutexes(c *leasehold.Client, names ...string) subject {
	if len(names) == 1 {
		return s.as(asMutex).named(c, names[0])
	}
	l := subject{locker: c.MultiMutex(names), e: s.env}
	for _, name := range names {
		l.keys = append(l.keys, c.Mutex(name).Key())
	}
	return l
}

// onMultiMutex runs test with the mutexes of two Clients.
func onMultiMutex(t *testing.T, test func(t *testing.T, s scene, ours, theirs func(names ...string) subject)) {
	contract(t, []lockKind{asMulti}, allTopologies, func(t *testing.T, s scene) {
		of := func(c *leasehold.Client) func(...string) subject {
			return func(names ...string) subject { return s.mutexes(c, names...) }
		}
		test(t, s, of(s.client(withShortLease)), of(s.client()))
	})
}

// On a cluster these have three slots.
var threeNames = []string{"a", "b", "c"}

func TestAMultiMutexTakesAllOfItsNamesOrNone(t *testing.T) {
	onMultiMutex(t, func(t *testing.T, s scene, ours, theirs func(...string) subject) {
		all := ours("c", "a", "b", "a")
		_, h := all.hold(longLease)
		for _, name := range threeNames {
			theirs(name).isBusy()
			ours(name).hasDepths("1")
		}
		all.release(h)

		for _, name := range threeNames {
			s.drains()
			_, h := theirs(name).hold(longLease)
			for _, wait := range []time.Duration{0, 50 * time.Millisecond} {
				assert.ErrorContains(t, all.fails(t.Context(), wait, longLease, leasehold.ErrBusy), `"`+name+`"`)
				for _, other := range threeNames {
					eventually(t, "the others are given back", func() bool { return other == name || len(ours(other).owners()) == 0 })
				}
			}
			theirs(name).release(h)
		}
		s.drains()
	})
}

func TestOppositeOrdersDoNotDeadlock(t *testing.T) {
	onMultiMutex(t, func(t *testing.T, s scene, _, _ func(...string) subject) {
		c, d := s.client(withPatience), s.client(withPatience)
		takeTurns(t, t.Context(), 24, s.mutexes(c, "a", "b"), s.mutexes(d, "b", "a"), s.mutexes(c, "c", "b", "b"), s.mutexes(d, "b"))
		s.drains()
	})
}

func TestNamesTakenStayAliveAndTheLeaseStartsWithTheLast(t *testing.T) {
	onMultiMutex(t, func(t *testing.T, _ scene, ours, theirs func(...string) subject) {
		_, h := theirs("b").hold(longLease)
		all := ours(threeNames...)
		waiter := all.queueIn(t.Context(), shortLease)
		owners := ours("a").owners()
		require.Len(t, owners, 1)
		time.Sleep(shortLease * 4 / 3)
		assert.Equal(t, owners, ours("a").owners())

		released := time.Now()
		theirs("b").release(h)
		waiter.granted()
		all.hasLease(shortLease, released)
		requireOnly(t, causeOf(t, waiter.ctx), leasehold.ErrLost)
		theirs("a").enter()
	})
}

func TestACancelledMultiMutexGivesBackWhatItTook(t *testing.T) {
	onMultiMutex(t, func(t *testing.T, _ scene, ours, theirs func(...string) subject) {
		theirs("c").hold(longLease)
		ctx, cancel := context.WithCancel(t.Context())
		waiter := ours(threeNames...).queueIn(ctx, longLease)
		cancel()
		waiter.failed(context.Canceled)
		theirs("a", "b").enter()
	})
}

func TestANameLostWhileWaitingIsTakenAgain(t *testing.T) {
	onMultiMutex(t, func(_ *testing.T, _ scene, ours, theirs func(...string) subject) {
		_, h := theirs("b").hold(longLease)
		waiter := ours("a", "b").queue()
		ours("a").vanish()
		theirs("b").release(h)
		waiter.granted()
		theirs("a").isBusy()
		waiter.release()
	})
}

func TestAMultiMutexAndAMutexReenterEachOther(t *testing.T) {
	onMultiMutex(t, func(_ *testing.T, s scene, ours, theirs func(...string) subject) {
		ctx, outer := ours("b").hold(longLease)
		ctx, all := ours(threeNames...).holdIn(ctx, longLease)
		_, inner := ours("c").holdIn(ctx, longLease)
		ours("a").hasDepths("1")
		ours("b").hasDepths("2")
		ours("c").hasDepths("2")

		ours(threeNames...).release(all)
		theirs("a").isFree()
		theirs("b").isBusy()
		theirs("c").isBusy()
		ours("c").release(inner)
		ours("b").release(outer)
		s.drains()
	})
}

func TestLosingOneNameLosesTheHold(t *testing.T) {
	onMultiMutex(t, func(t *testing.T, s scene, ours, _ func(...string) subject) {
		all := ours(threeNames...)
		ctx, h := all.hold(longLease)
		ours("b").vanish()
		err := causeOf(t, ctx)
		requireOnly(t, err, leasehold.ErrLost)
		assert.ErrorContains(t, err, `"b"`)
		requireOnly(t, all.Unlock(h), leasehold.ErrLost)
		s.drains()
	})
}

func TestABadListOfNamesChangesNothing(t *testing.T) {
	contract(t, []lockKind{asMulti}, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		for says, names := range map[string][]string{"0 names": nil, "1001 names": numbered(1001), "empty": {"a", ""}} {
			assert.ErrorContains(t, s.mutexes(c, names...).fails(t.Context(), patience, longLease, leasehold.ErrInvalid), says)
		}
		assert.Empty(t, s.storedKeys())

		s.as(asWriter).named(c, "b").hold(longLease)
		before := s.storedKeys()
		_ = s.mutexes(c, threeNames...).fails(t.Context(), patience, longLease, leasehold.ErrInvalid)
		eventually(t, "the other names are given back", func() bool { return len(s.storedKeys()) == len(before) })
	})
}

func TestAMultiMutexLeavesTheCallersSliceAlone(t *testing.T) {
	onEach(t, []topology{onMiniredis}, func(t *testing.T, e *env) {
		names := []string{"b", "a", "b"}
		given := slices.Clone(names)
		e.client().MultiMutex(given)
		assert.Equal(t, names, given)
	})
}

func TestAWaitingMultiMutexLeavesTheLaterNamesAlone(t *testing.T) {
	contract(t, []lockKind{asMulti}, linkable, func(t *testing.T, s scene) {
		c, link := s.linked()
		_, h := s.mutexes(s.client(), "a").hold(longLease)
		waiter := s.mutexes(c, "a", "b").queue()
		// The first round's release of b may share a batch with the first check-in.
		first := countOps(link, "take")
		eventually(t, "the first round is over", func() bool { return first.Load() >= 2 })
		later := link.HoldReply(faultlink.Contains(opText("take"), c.Mutex("b").Key()))
		later.Release()
		checkIns := countOps(link, "take")
		eventually(t, "it has checked in", func() bool { return checkIns.Load() >= 2 })
		select {
		case <-later.Fired():
			t.Error("a check-in asked for a later name")
		default:
		}
		inTurn(t, h, waiter)
	})
}

func TestAMultiMutexRidesOutAFaultAsItsLeaseStarts(t *testing.T) {
	contract(t, []lockKind{asMulti}, linkable, func(t *testing.T, s scene) {
		c, link := s.linked()
		_, h := s.mutexes(s.client(), "b").hold(longLease)
		waiter := s.mutexes(c, "a", "b").queueIn(t.Context(), longLease)
		restart := link.HoldRequest(sends(fmt.Sprint("renew ", longLease.Milliseconds())))
		inTurn(t, h, waiter)
		receive(t, restart.Fired())
		restart.Release()
	})
}
