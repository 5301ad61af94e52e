package leasehold_test

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
)

// These tests run in virtual time, in which a round trip takes none and no timer
// is late. So each gets one try, and asserts its times to the millisecond, which
// is what Redis counts in.

const (
	timedName = "order:42"
	// shortLease is long enough to start on a reservation, and shortTrust is how
	// much of it the holder relies on: all but 1%, 50 ms and 1 ms.
	shortLease = 6 * time.Second
	shortTrust = shortLease - shortLease/100 - 51*time.Millisecond
	// promptly is how soon after an expiry the next waiter must be in.
	promptly = 100 * time.Millisecond
)

type tryLock func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)

// A timeline is one kind of lock in one mode, on servers in a bubble.
type timeline struct {
	t          *testing.T
	mode, kind string
	servers    []*embedded.Server
	start      time.Time
}

var (
	everyKind = map[string][]string{
		"queued":   {"mutex", "writer", "reader", "semaphore", "multi"},
		"redisson": {"mutex", "writer", "reader", "multi"},
		"quorum":   {"mutex", "multi"},
	}
	// handedOffKinds can enter on a message from Redis alone.
	handedOffKinds = map[string][]string{"queued": {"mutex", "writer", "reader", "semaphore"}}
)

func inVirtualTime(t *testing.T, kinds map[string][]string, test func(t *testing.T, tl timeline)) {
	t.Parallel()
	for mode := range kinds {
		for _, kind := range kinds[mode] {
			t.Run(mode+"/"+kind, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					tl := timeline{t: t, mode: mode, kind: kind, start: time.Now()}
					for len(tl.servers) == 0 || mode == "quorum" && len(tl.servers) < 3 {
						s, err := embedded.StartInMemory()
						require.NoError(t, err)
						t.Cleanup(s.Close)
						tl.servers = append(tl.servers, s)
					}
					test(t, tl)
				})
			})
		}
	}
}

// A contender is a Client of its own, with the lock under test.
type contender struct {
	timeline
	client *leasehold.Client
	try    tryLock
	key    string
	links  []*embedded.Link
}

func (tl timeline) contender(lease time.Duration, opts ...leasehold.LockOption) contender {
	p := contender{timeline: tl}
	var rdbs []redis.UniversalClient
	for _, s := range tl.servers {
		link := s.Link()
		rdb := link.Client()
		tl.t.Cleanup(func() { _ = rdb.Close() })
		p.links, rdbs = append(p.links, link), append(rdbs, rdb)
	}
	clientOpts := []leasehold.Option{leasehold.WithLogger(slog.New(slog.DiscardHandler))}
	if lease != leasehold.AutoRenew {
		clientOpts = append(clientOpts, leasehold.WithLease(lease))
	}
	if tl.mode == "redisson" {
		clientOpts = append(clientOpts, leasehold.WithRedisson())
	}
	var (
		c   *leasehold.Client
		err error
	)
	if len(rdbs) > 1 {
		c, err = leasehold.NewQuorum(rdbs, clientOpts...)
	} else {
		c, err = leasehold.New(rdbs[0], clientOpts...)
	}
	require.NoError(tl.t, err)
	tl.t.Cleanup(func() { _ = c.Close() })

	p.client, p.key = c, c.Mutex(timedName).Key()
	p.try = map[string]tryLock{
		"mutex":  c.Mutex(timedName, opts...).TryLock,
		"writer": c.RWMutex(timedName, opts...).TryLock,
		"reader": c.RWMutex(timedName, opts...).TryRLock,
		"multi":  c.MultiMutex([]string{timedName, timedName + "+"}, opts...).TryLock,
		"semaphore": func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
			return c.Semaphore(timedName, 1, opts...).TryAcquire(ctx, 1, wait, lease)
		},
	}[tl.kind]
	return p
}

// rival returns a contender that the lock under test excludes.
func (tl timeline) rival() contender {
	if tl.kind == "reader" {
		tl.kind = "writer"
	}
	return tl.contender(leasehold.AutoRenew)
}

func (tl timeline) now() time.Duration { return time.Since(tl.start).Round(time.Millisecond) }

// sleepUntil returns once all that is due by then has happened.
func (tl timeline) sleepUntil(at time.Duration) {
	time.Sleep(at - time.Since(tl.start))
	synctest.Wait()
}

// surplus is by how much the hash of a reader that Java can see outlasts its lease.
func (tl timeline) surplus() time.Duration {
	if tl.mode == "redisson" && tl.kind == "reader" {
		return 250 * time.Millisecond
	}
	return 0
}

// expiresAt checks when the lease ends in Redis, on every server.
func (p contender) expiresAt(at time.Duration) {
	p.t.Helper()
	for _, s := range p.servers {
		require.Equal(p.t, at, p.now()+s.Miniredis().TTL(p.key).Round(time.Millisecond)-p.surplus(), "at %v", p.now())
	}
}

// A tenure is a hold, and when it began and its context ended.
type tenure struct {
	ctx   context.Context
	hold  *leasehold.Hold
	began time.Duration
	ended chan time.Duration
}

// enter waits for the lock.
func (p contender) enter(lease time.Duration) tenure {
	p.t.Helper()
	ctx, hold, err := p.try(p.t.Context(), time.Minute, lease)
	require.NoError(p.t, err)
	ended := make(chan time.Duration, 1)
	context.AfterFunc(ctx, func() { ended <- p.now() })
	return tenure{ctx, hold, p.now(), ended}
}

// toldFirst has a rival wait for a lock whose lease ends in Redis at expiry. The
// holder must be told at told, and the rival must enter promptly after expiry.
func (tl timeline) toldFirst(holder tenure, told, expiry time.Duration) {
	tl.t.Helper()
	next := tl.rival().enter(leasehold.AutoRenew)
	require.ErrorIs(tl.t, context.Cause(holder.ctx), leasehold.ErrLost, "the rival entered before the holder was told")
	require.Equal(tl.t, told, <-holder.ended)
	require.Less(tl.t, told, expiry)
	require.GreaterOrEqual(tl.t, next.began, expiry)
	require.LessOrEqual(tl.t, next.began, expiry+tl.surplus()+promptly)
}

func TestTheDefaultLeaseOf30SecondsIsRenewedEvery10(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		p := tl.contender(leasehold.AutoRenew)
		holder := p.enter(leasehold.AutoRenew)
		for at := 10 * time.Second; at <= 40*time.Second; at += 10 * time.Second {
			tl.sleepUntil(at - time.Millisecond)
			p.expiresAt(at + 20*time.Second)
			tl.sleepUntil(at)
			p.expiresAt(at + 30*time.Second)
		}
		require.NoError(t, holder.ctx.Err())
	})
}

func TestARenewedLeaseIsRenewedEveryThirdOfIt(t *testing.T) {
	inVirtualTime(t, everyKind, func(_ *testing.T, tl timeline) {
		p := tl.contender(leasehold.AutoRenew, leasehold.Renewed())
		p.enter(shortLease)
		for at := shortLease / 3; at <= shortLease; at += shortLease / 3 {
			tl.sleepUntil(at - time.Millisecond)
			p.expiresAt(at + shortLease*2/3)
			tl.sleepUntil(at)
			p.expiresAt(at + shortLease)
		}
	})
}

func TestTheHolderOfAFixedLeaseIsToldFirst(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		holder := tl.contender(leasehold.AutoRenew).enter(shortLease)
		require.Equal(t, shortTrust, holder.hold.Until().Sub(tl.start))
		tl.toldFirst(holder, shortTrust, shortLease)
	})
}

func TestAHolderThatIsCutOffIsToldFirst(t *testing.T) {
	for name, outage := range map[string]func(*embedded.Link){
		"closed": func(l *embedded.Link) { l.Cut() },
		"silent": (*embedded.Link).Mute,
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, everyKind, func(_ *testing.T, tl timeline) {
				const renewed = shortLease / 3
				p := tl.contender(shortLease)
				holder := p.enter(leasehold.AutoRenew)
				tl.sleepUntil(renewed)
				for _, link := range p.links {
					outage(link)
				}
				tl.toldFirst(holder, renewed+shortTrust, renewed+shortLease)
			})
		})
	}
}

func TestAHolderPastMaxHoldIsToldFirst(t *testing.T) {
	inVirtualTime(t, everyKind, func(_ *testing.T, tl timeline) {
		const lastRenewal = shortLease * 2 / 3
		holder := tl.contender(shortLease, leasehold.MaxHold(lastRenewal+time.Second)).enter(leasehold.AutoRenew)
		tl.toldFirst(holder, lastRenewal+shortTrust, lastRenewal+shortLease)
	})
}

func TestAHolderWhoseHandOffIsNeverClaimedIsToldFirst(t *testing.T) {
	inVirtualTime(t, handedOffKinds, func(_ *testing.T, tl timeline) {
		// The waiter's last check-in is at 0, and its reservation counts from there.
		const reservation = 3 * time.Second
		first, p := tl.rival().enter(time.Minute), tl.contender(leasehold.AutoRenew)
		time.AfterFunc(time.Millisecond, func() {
			p.links[0].Mute()
			first.hold.Unlock()
		})
		tl.toldFirst(p.enter(leasehold.AutoRenew), reservation-reservation/100-51*time.Millisecond, reservation)
	})
}

func TestAReleaseLetsTheWaiterInAtOnce(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		const released = 1234 * time.Millisecond // when the waiter would not look by itself
		first := tl.rival().enter(time.Minute)
		time.AfterFunc(released, func() { first.hold.Unlock() })
		require.Equal(t, released, tl.contender(leasehold.AutoRenew).enter(leasehold.AutoRenew).began)
	})
}

func TestAVanishedLockIsNoticedWithinASecond(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		p := tl.contender(leasehold.AutoRenew)
		holder := p.enter(time.Minute)
		synctest.Wait() // for a quorum's last server
		for _, s := range tl.servers {
			require.True(t, s.Miniredis().Del(p.key))
		}
		require.LessOrEqual(t, <-holder.ended, time.Second)
		require.ErrorIs(t, context.Cause(holder.ctx), leasehold.ErrLost)
	})
}

func TestPassingAHoldOnDoesNotRenewItPastMaxHold(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		const maxHold = 3 * shortLease
		holder := tl.contender(shortLease, leasehold.MaxHold(maxHold))
		_, h, err := holder.try(t.Context(), 0, leasehold.AutoRenew)
		for err == nil {
			require.LessOrEqual(t, tl.now(), maxHold+shortLease)
			var ticket string
			if ticket, err = h.HandOver(t.Context()); err == nil {
				time.Sleep(shortLease / 2) // The ticket travels, and nobody holds meanwhile.
				_, h, err = holder.client.Resume(t.Context(), ticket)
			}
		}
		require.ErrorIs(t, err, leasehold.ErrLost)
		require.Greater(t, tl.now(), maxHold)
	})
}

func TestWantedIsClosedWithin100Milliseconds(t *testing.T) {
	inVirtualTime(t, everyKind, func(t *testing.T, tl timeline) {
		_, h, err := tl.contender(shortLease).try(t.Context(), 0, leasehold.AutoRenew)
		require.NoError(t, err)
		go func() {
			<-h.Wanted()
			h.Unlock()
		}()
		const queues = time.Second + time.Millisecond
		tl.sleepUntil(queues)
		_, _, err = tl.rival().try(t.Context(), promptly, leasehold.AutoRenew)
		require.NoError(t, err)
		require.Greater(t, tl.now(), queues)
	})
}
