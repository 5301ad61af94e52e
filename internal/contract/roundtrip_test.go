package contract

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// opText is how an operation of the script starts on the wire.
func opText(op string) string { return "\r\n" + op + " " }

// sends matches a request that carries the operation.
func sends(op string) faultlink.Match { return faultlink.Contains(opText(op)) }

// countOps counts the operation in the requests that cross the link from now on.
func countOps(link *faultlink.Link, op string) *atomic.Int64 {
	var n atomic.Int64
	link.DropRequest(func(request []byte) bool {
		n.Add(int64(bytes.Count(request, []byte(opText(op)))))
		return false
	})
	return &n
}

// takesOneTripEachWay counts the round trips of an uncontended lock and unlock.
func takesOneTripEachWay(t *testing.T, l subject, link *faultlink.Link) {
	l.isFree() // connects
	// The watchdog first looks for a hold after most of a second, so a cycle that
	// takes longer has other traffic.
	const undisturbed = 700 * time.Millisecond
	var in, out int64
	atBest(t, undisturbed, func() time.Duration {
		began, before := time.Now(), link.Stats()
		_, h := l.hold(leasehold.AutoRenew)
		held := link.Stats()
		l.release(h)
		in, out = held.RoundTrips-before.RoundTrips, link.Stats().RoundTrips-held.RoundTrips
		if link.Stats().Accepted > before.Accepted {
			return patience // it includes a handshake
		}
		return time.Since(began)
	})
	assert.EqualValues(t, 1, in, "round trips to lock")
	assert.EqualValues(t, 1, out, "round trips to unlock")
}

func TestAFreeLockTakesOneRoundTripEachWay(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis, onRedis, onRedisson}, func(t *testing.T, s scene) {
		c, link := s.linked()
		takesOneTripEachWay(t, s.lock(c), link)
		if s.queued() && (s.kind == asMutex || s.kind == asWriter) {
			takesOneTripEachWay(t, s.lock(c, leasehold.Fenced()), link)
		}
	})
}

func TestAThousandFreeNamesTakeOneRoundTripEachWay(t *testing.T) {
	onEach(t, []topology{onRedis}, func(t *testing.T, e *env) {
		c, link := e.linked()
		takesOneTripEachWay(t, subject{locker: c.MultiMutex(numbered(1000)), e: e}, link)
	})
}

func numbered(n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf("item:%04d", i)
	}
	return names
}

func TestNoWaitIsOneAttempt(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		s.rival().hold(longLease)
		c, link := s.linked()
		takes, releases := countOps(link, "take"), countOps(link, "release")
		s.lock(c).isBusy()
		_ = s.lock(c).fails(t.Context(), -time.Second, longLease, leasehold.ErrBusy)
		assert.EqualValues(t, 2, takes.Load())
		assert.Zero(t, releases.Load())
	})
}

func TestAHandOffTellsOnlyTheNextWaiter(t *testing.T) {
	contract(t, exclusiveKinds, oneServer, func(t *testing.T, s scene) {
		_, h := s.rival().hold(longLease)
		next := s.rival().queue()
		s.rival().queue()
		s.rival().queue()
		tap := s.rdb.PSubscribe(t.Context(), s.prefix+"*")
		defer tap.Close()
		_, err := tap.Receive(t.Context())
		require.NoError(t, err)

		require.NoError(t, h.Unlock())
		next.granted()
		s.command("publish", s.prefix+"end", "")
		messages := tap.Channel()
		owner, _, _ := strings.Cut(receive(t, messages).Payload, " ")
		assert.Contains(t, s.rival().owners(), owner)
		assert.Equal(t, s.prefix+"end", receive(t, messages).Channel)
	})
}

// offerUnanswered frees a lock for a waiter whose requests no longer reach Redis.
// It reports whether the waiter has entered on the offer alone.
func offerUnanswered(ctx context.Context, s scene, waiting subject, link *faultlink.Link, lease time.Duration) (*attempt, bool) {
	b := s.rival()
	_, h := b.hold(longLease)
	waiter := waiting.queueIn(ctx, lease)
	s.awaitListener()
	checkIn := link.HoldReply(sends("take"))
	checkIn.Release()
	receive(s.t, checkIn.Answered())
	link.Silence(faultlink.Requests)
	b.release(h)
	return waiter, waiter.overWithin(time.Second)
}

// enterOnOffer returns a hold whose claim is stuck in the link. An offer that a
// busy machine has let grow old is rightly passed over, so it tries again.
func enterOnOffer(ctx context.Context, s scene, waiting subject, link *faultlink.Link) (waiter *attempt) {
	atBest(s.t, 0, func() time.Duration {
		var entered bool
		if waiter, entered = offerUnanswered(ctx, s, waiting, link, leasehold.AutoRenew); entered {
			return 0
		}
		link.Resume()
		waiter.granted().release()
		return time.Since(waiter.began)
	})
	return waiter.granted()
}

var oneNameKinds = []lockKind{asMutex, asWriter, asReader, asPermit}

func TestAHandOffStartsBeforeItsClaimIsAnswered(t *testing.T) {
	contract(t, oneNameKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked()
		a := s.lock(c)
		request, cancel := context.WithCancel(t.Context())
		waiter := enterOnOffer(request, s, a, link)
		assert.LessOrEqual(t, a.ttl(), placeLease)
		assert.Less(t, time.Until(waiter.hold.Until()), placeLease)

		// The claim is no renewal: it is sent again, cancelled or not.
		cancel()
		link.Cut()
		resumed := time.Now()
		link.Resume()
		eventually(t, "the lease starts", func() bool { return time.Until(waiter.hold.Until()) > placeLease })
		a.hasLease(30*time.Second, resumed)
		waiter.release()
	})
}

func TestAHandOffThatIsNeverClaimedIsLost(t *testing.T) {
	contract(t, oneNameKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked()
		waiter := enterOnOffer(t.Context(), s, s.lock(c), link)
		s.rival().enter()
		requireOnly(t, causeOf(t, waiter.ctx), leasehold.ErrLost)
		link.Resume()
	})
}

func TestAShortLeaseOrMinHoldWaitsForItsClaim(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked()
		for lease, l := range map[time.Duration]subject{
			placeLease - time.Millisecond: s.lock(c),
			longLease:                     s.lock(c, leasehold.MinHold(50*time.Millisecond)),
		} {
			waiter, entered := offerUnanswered(t.Context(), s, l, link, lease)
			require.False(t, entered)
			link.Resume()
			waiter.granted().release()
			eventually(t, "the lock is free", func() bool { return l.ttl() == 0 })
		}
	})
}

// After a failover, a request can have a place on both servers, while the inbox
// still hears from the old one.
func TestAnOfferFromAFormerServerLetsNobodyIn(t *testing.T) {
	contract(t, oneNameKinds, []topology{onMiniredis}, func(t *testing.T, former scene) {
		current := scene{newEnv(t, onMiniredis), former.kind}
		current.prefix = former.prefix
		link := faultlink.New(t, former.addrs[0])
		var addr atomic.Value
		addr.Store(link.Addr())
		c := former.clientWith(redis.UniversalOptions{Addrs: former.addrs, Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr.Load().(string))
		}}, signalWaits)
		l := former.lock(c)
		_, h := former.rival().hold(longLease)
		first := l.queue()
		former.awaitListener()
		inTurn(t, h, first)

		_, stale := former.rival().hold(longLease)
		_, h = current.rival().hold(longLease)
		addr.Store(current.addrs[0])
		link.DropReply(sends("take"))
		for range few { // for the other connections in the pool
			link.DropRequest(sends("take"))
		}
		waiter := l.queue()
		require.NoError(t, stale.Unlock())
		waiter.overWithin(500 * time.Millisecond)
		inTurn(t, h, waiter)
	})
}
