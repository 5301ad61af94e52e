package compat

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/compat/peer"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// rival returns a request that excludes r, and itself.
func rival(r peer.Request) peer.Request {
	if r.Kind == peer.Reader {
		r.Kind = peer.Writer
	}
	return r
}

func TestOneExcludesTheOtherUntilItReleases(t *testing.T) {
	eachKind(t, allModes, func(_ *testing.T, r peer.Request, a, b process) {
		g := a.hold(r)
		b.isBusy(rival(r))
		waiter := b.queue(rival(r))
		a.release(g)
		g = waiter.reply()
		a.isBusy(r)
		b.release(g)
		a.release(a.hold(r))
	})
}

func TestReadersShare(t *testing.T) {
	bothWays(t, []mode{queued, redisson}, func(_ *testing.T, _ mode, a, b process) {
		r := peer.Request{Kind: peer.Reader, Name: "prices"}
		first, second := a.hold(r), b.hold(r)
		a.release(first)
		a.isBusy(rival(r))
		b.release(second)
		a.hold(rival(r))
	})
}

func TestWaitersEnterInOrderWithRisingTokens(t *testing.T) {
	eachKind(t, []mode{queued}, func(t *testing.T, r peer.Request, a, b process) {
		r.Fenced = r.Kind == peer.Mutex || r.Kind == peer.Writer
		holder, g := a, a.hold(r)
		waiters := []pending[peer.Grant]{b.queue(rival(r)), a.queue(r), b.queue(rival(r)), b.queue(rival(r)), a.queue(r)}
		for i, waiter := range waiters {
			for _, later := range waiters[i:] {
				require.False(t, later.over(), "a waiter entered before its turn")
			}
			holder.release(g)
			next := waiter.reply()
			if r.Fenced {
				require.Greater(t, next.Token, g.Token)
			}
			holder, g = waiter.process, next
		}
	})
}

// A waiter that misses the message still finds its turn by asking. This one cannot ask.
func TestOneHandsOffToTheOtherByMessage(t *testing.T) {
	eachKind(t, []mode{{"queued", 1, false, []peer.Kind{peer.Mutex, peer.Writer, peer.Reader, peer.Semaphore}}},
		func(t *testing.T, r peer.Request, a, b process) {
			// A message that a busy machine has let grow old is rightly passed over.
			a.eventually("a waiter enters on the message alone", func() bool {
				g := a.hold(rival(r))
				waiter := b.queue(r)
				a.eventually("the waiter listens", func() bool { return len(a.rdb.PubSubChannels(t.Context(), "*").Val()) > 0 })
				checkIn := b.link.HoldReply(faultlink.Contains("take "))
				checkIn.Release()
				a.eventually("the waiter checks in", func() bool {
					select {
					case <-checkIn.Answered():
						return true
					default:
						return false
					}
				})
				b.link.Silence(faultlink.Requests)
				a.release(g)
				released := time.Now()
				a.eventually("it enters or not", func() bool { return waiter.over() || time.Since(released) > time.Second })
				entered := waiter.over()
				b.link.Resume()
				b.release(waiter.reply())
				return entered
			})
		})
}

func TestAWaiterEntersWhenTheOthersLeaseRunsOut(t *testing.T) {
	eachKind(t, allModes, func(t *testing.T, r peer.Request, a, b process) {
		short, began := r, time.Now()
		short.Lease = 500 * time.Millisecond
		a.hold(short)
		b.hold(rival(r))
		require.GreaterOrEqual(t, time.Since(began), short.Lease-time.Millisecond)
	})
}

func TestMinHoldKeepsTheOtherOut(t *testing.T) {
	eachKind(t, allModes, func(_ *testing.T, r peer.Request, a, b process) {
		kept := r
		kept.MinHold = time.Hour
		a.release(a.hold(kept))
		b.isBusy(rival(r))
	})
}

func TestOneResumesTheOthersTicket(t *testing.T) {
	eachKind(t, allModes, func(t *testing.T, r peer.Request, a, b process) {
		ticket := ask[string](a, "HandOver", a.hold(r))
		b.isBusy(rival(r))
		g := ask[peer.Grant](b, "Resume", ticket)
		a.isBusy(rival(r))

		again := send[peer.Grant](a, "Resume", ticket)
		a.eventually("Resume returns", again.over)
		require.ErrorContains(t, again.call.Error, "the ticket has been used")
		b.release(g)
		a.hold(rival(r))
	})
}

func TestATicketCarriesItsTokenAndMinHold(t *testing.T) {
	bothWays(t, []mode{queued}, func(t *testing.T, _ mode, a, b process) {
		r := peer.Request{Kind: peer.Mutex, Name: "job", Fenced: true, MinHold: time.Hour}
		given := a.hold(r)
		resumed := ask[peer.Grant](b, "Resume", ask[string](a, "HandOver", given))
		require.Positive(t, given.Token)
		require.GreaterOrEqual(t, resumed.Token, given.Token)
		b.release(resumed)
		a.isBusy(r)
	})
}

func TestBothDescribeALockAlike(t *testing.T) {
	eachKind(t, []mode{queued}, func(t *testing.T, r peer.Request, a, b process) {
		r.Label = "a label\nof two lines"
		a.hold(r)
		b.queue(rival(r))
		describe := func(p process) leasehold.LockInfo {
			info := ask[leasehold.LockInfo](p, "Inspect", r.Name)
			require.Len(t, info.Holders, 1)
			require.Len(t, info.Waiters, 1)
			for _, owner := range []*leasehold.OwnerInfo{&info.Holders[0], &info.Waiters[0]} {
				require.Equal(t, r.Label, owner.Label)
				owner.Age, owner.Remaining = 0, 0
			}
			return info
		}
		require.Equal(t, describe(a), describe(b))
	})
}

func TestBothCountOneLatchDown(t *testing.T) {
	bothWays(t, []mode{queued}, func(t *testing.T, _ mode, a, b process) {
		require.True(t, ask[bool](a, "SetLatch", "ready"))
		require.False(t, ask[bool](b, "SetLatch", "ready"))
		waiter := send[bool](b, "AwaitLatch", "ready")
		require.Equal(t, 1, ask[int](b, "CountDown", "ready"))
		require.False(t, waiter.over())
		require.Zero(t, ask[int](a, "CountDown", "ready"))
		waiter.reply()
	})
}
