package contract

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

var quorumKinds = []lockKind{asMutex, asMulti}

// Owners that no Client of a test has.
const (
	ownerX = "00000000-0000-0000-0000-000000000000:1"
	ownerY = "00000000-0000-0000-0000-000000000000:2"
)

// linkedToAll returns a Client that has heard from every server of the quorum,
// each through a link.
func (s scene) linkedToAll(opts ...leasehold.Option) (*leasehold.Client, []*faultlink.Link) {
	var (
		rdbs  []redis.UniversalClient
		links []*faultlink.Link
	)
	for _, addr := range s.addrs {
		link := faultlink.New(s.t, addr)
		rdbs, links = append(rdbs, s.dial(redis.UniversalOptions{Addrs: []string{link.Addr()}})), append(links, link)
	}
	c := s.clientOn(rdbs, append(opts, signalWaits)...)
	l := s.named(c, "warm-up")
	l.release(l.holdEverywhere())
	s.drains()
	return c, links
}

// linkedAt is linkedToAll for a test that needs one of the links.
func (s scene) linkedAt(server int, opts ...leasehold.Option) (*leasehold.Client, *faultlink.Link) {
	c, links := s.linkedToAll(opts...)
	return c, links[server]
}

// holdEverywhere takes a lock that is free, and returns once every server has it.
func (l subject) holdEverywhere() *leasehold.Hold {
	_, h := l.hold(longLease)
	for _, rdb := range l.e.rdbs {
		eventually(l.e.t, "every server has the lock", func() bool {
			return rdb.Exists(l.e.t.Context(), l.keys...).Val() == int64(len(l.keys))
		})
	}
	return h
}

// seat gives the lock's last name to an owner on one server, until the function
// that it returns is called.
func (l subject) seat(server int, owner string) (vacate func()) {
	t, rdb, key := l.e.t, l.e.rdbs[server], l.keys[len(l.keys)-1]
	require.NoError(t, rdb.HSet(t.Context(), key, owner, 1).Err())
	require.NoError(t, rdb.Expire(t.Context(), key, longLease).Err())
	return func() { require.NoError(t, rdb.HDel(t.Context(), key, owner).Err()) }
}

func TestAQuorumWithSlowServersGrantsWhatHasBeenUnlocked(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(t *testing.T, s scene) {
		clientA, lagging := s.linkedAt(2)
		clientB, slow := s.linkedAt(1)
		a, b := s.lock(clientA), s.lock(clientB)
		h := a.holdEverywhere()
		late := lagging.HoldRequest(sends("release"))
		defer late.Release()
		a.release(h)

		vote := slow.HoldReply(faultlink.Contains(opText("take"), b.keys[0]))
		call := b.start(t.Context(), 0, longLease)
		call.overWithin(200 * time.Millisecond)
		vote.Release()
		call.granted().release()
	})
}

// An Unlock and a refused attempt each return before their slowest server has
// heard. Between them they can cover a majority.
func TestAQuorumDoesNotTakeLeftoversForAHolder(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(t *testing.T, s scene) {
		c, link := s.linkedAt(0, withPatience)
		l := s.lock(c)
		vacate := l.seat(0, ownerX)
		l.seat(1, ownerY)

		takes, call := countOps(link, "take"), l.start(t.Context(), 0, longLease)
		eventually(t, "it has asked again", func() bool { return takes.Load() > 3 || call.over() })
		vacate()
		call.granted().release()
	})
}

func TestAQuorumDoesNotReportLeftoversAsAHolder(t *testing.T) {
	t.Parallel()
	for name, way := range map[string]struct {
		op   string
		look func(context.Context, *leasehold.Client) (held bool, err error)
	}{
		"IsLocked": {"peek", func(ctx context.Context, c *leasehold.Client) (bool, error) {
			return c.Mutex(lockName).IsLocked(ctx)
		}},
		"ForceUnlock": {"peek", func(ctx context.Context, c *leasehold.Client) (bool, error) {
			return c.Mutex(lockName).ForceUnlock(ctx)
		}},
		"Inspect": {"inspect", func(ctx context.Context, c *leasehold.Client) (bool, error) {
			info, err := c.Inspect(ctx, lockName)
			return len(info.Holders) > 0, err
		}},
		"List": {"inspect", func(ctx context.Context, c *leasehold.Client) (bool, error) {
			for _, err := range c.List(ctx, "") {
				return true, err
			}
			return false, nil
		}},
	} {
		runScenes(t, "/"+name, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
			c, link := s.linkedAt(0, withPatience)
			l := s.lock(c)
			vacate := l.seat(0, ownerX)
			l.seat(1, ownerY)

			asked, answer := countOps(link, way.op), make(chan bool, 1)
			go func() {
				held, err := way.look(t.Context(), c)
				assert.NoError(t, err)
				answer <- held
			}()
			eventually(t, "it has asked again", func() bool { return asked.Load() > 2 || len(answer) > 0 })
			vacate()
			assert.False(t, receive(t, answer))
		})
	}
}

// Owners that have died keep everyone out until their leases end.
func TestAQuorumThatStaysSplitIsBusy(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(t *testing.T, s scene) {
		c := s.client()
		l := s.lock(c)
		l.seat(0, ownerX)
		l.seat(1, ownerY)
		l.isBusy()

		last := c.Mutex(lockName + strings.Repeat("+", len(l.keys)-1))
		for _, call := range []func(context.Context) (bool, error){last.IsLocked, last.ForceUnlock} {
			held, err := call(t.Context())
			require.NoError(t, err)
			assert.True(t, held)
		}
		s.drains()
	})
}

// Nothing times out here, so a call that went on asking would not end.
func TestAQuorumKnowsAHolderBesideALeftover(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(t *testing.T, s scene) {
		c, slow := s.linkedAt(2, leasehold.WithTimeout(time.Hour))
		l := s.lock(c)
		l.seat(0, ownerX)
		l.seat(1, ownerY)
		l.seat(2, ownerY)
		slow.SetLatency(50 * time.Millisecond)
		l.start(t.Context(), 0, longLease).failed(leasehold.ErrBusy)
	})
}

func TestOneOfTheRivalsForAFreeQuorumLockGetsIt(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		// Each is far from all servers but one.
		var rivals []subject
		for near := range s.addrs {
			c, links := s.linkedToAll(withPatience)
			for i, link := range links {
				if i != near {
					link.SetLatency(10 * time.Millisecond)
				}
			}
			rivals = append(rivals, s.lock(c))
		}
		for range 5 {
			s.drains()
			var (
				wg      sync.WaitGroup
				winners syncList[*leasehold.Hold]
			)
			for _, l := range rivals {
				wg.Go(func() {
					if _, h, err := l.TryLock(t.Context(), 0, longLease); err == nil {
						winners.add(h)
					} else {
						assert.ErrorIs(t, err, leasehold.ErrBusy)
					}
				})
			}
			wg.Wait()
			require.Len(t, winners.all(), 1)
			require.NoError(t, winners.all()[0].Unlock())
		}
	})
}

func TestAQuorumStopsWaitingForAServerThatStaysSilent(t *testing.T) {
	const timeout = 4 * time.Second
	inEachOutage(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene, outage func(*faultlink.Link)) {
		c, link := s.linkedAt(2, leasehold.WithTimeout(timeout))
		l := s.lock(c)
		outage(link)
		defer link.Resume()
		atBest(t, timeout/4, func() time.Duration {
			vacate := l.seat(0, ownerX)
			call := l.start(t.Context(), 0, longLease)
			call.overWithin(100 * time.Millisecond)
			vacate()
			call.granted().release()
			return call.ended.Sub(call.began)
		})
	})
}

// Nothing times out here, so a waiter that stood by for the slow server would not enter.
func TestAQuorumWaiterNeedsNoSlowServer(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(_ *testing.T, s scene) {
		c, slow := s.linkedAt(2, leasehold.WithTimeout(time.Hour))
		l := s.lock(c)
		slow.Silence(faultlink.Both)
		defer slow.Resume()
		vacate := l.seat(0, ownerX)
		waiter := l.queue()
		vacate()
		waiter.granted().release()
	})
}

func TestAQuorumWaiterHearsAFarServer(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(_ *testing.T, s scene) {
		c, far := s.linkedAt(2)
		l := s.lock(c)
		far.SetLatency(100 * time.Millisecond)
		l.seat(0, ownerX)
		l.enter().release()
	})
}

// With one of its two servers out of reach, a holder looks like a split vote.
func TestAWaitEndsOnTimeBesideAHolderOfABareMajority(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		c, link := s.linkedAt(0, withPatience)
		l := s.lock(c)
		l.seat(0, ownerX)
		l.seat(1, ownerX)
		link.Silence(faultlink.Both)
		defer link.Resume()
		const wait = 300 * time.Millisecond
		atBest(t, wait+leeway, func() time.Duration {
			call := l.start(t.Context(), wait, longLease).failed(leasehold.ErrBusy)
			return call.ended.Sub(call.began)
		})
	})
}

func TestAMultiMutexIsNotRefusedByWhatItGaveBack(t *testing.T) {
	contract(t, []lockKind{asMulti}, []topology{onQuorum}, func(t *testing.T, s scene) {
		c, links := s.linkedToAll(withPatience)
		l, first := s.lock(c), s.as(asMutex).lock(c)
		vacate := first.seat(0, ownerX)
		first.seat(1, ownerY)
		var late []*faultlink.Rule
		for _, link := range links[:2] {
			rule := link.HoldRequest(faultlink.Contains(opText("release"), l.keys[1]))
			defer rule.Release()
			late = append(late, rule)
		}
		takes, call := countOps(links[2], "take"), l.start(t.Context(), 0, longLease)
		eventually(t, "it has asked again", func() bool { return takes.Load() > 2 })
		vacate()
		call.overWithin(300 * time.Millisecond)
		for _, rule := range late {
			rule.Release()
		}
		call.granted().release()
	})
}

func TestAQuorumGivesBackAGrantAfterAnOutage(t *testing.T) {
	contract(t, quorumKinds, []topology{onQuorum}, func(t *testing.T, s scene) {
		const timeout = 2 * time.Second
		c, links := s.linkedToAll(leasehold.WithTimeout(timeout))
		l := s.lock(c)
		for _, link := range links {
			link.Silence(faultlink.Replies)
		}
		call := l.start(t.Context(), 0, longLease)
		eventually(t, "it is granted", func() bool { return len(l.owners()) == 1 })
		for _, link := range links {
			sever(link)
		}
		call.failed(leasehold.ErrUnavailable)
		time.Sleep(timeout * 5 / 2) // by when an Unlock would have given up
		for _, link := range links {
			link.Resume()
		}
		s.rival().enter().release()
	})
}

// The one grant that is left keeps everyone out, since the third server is down.
func TestAQuorumBesideADeadServerGivesBackAGrantAfterAnOutage(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		const timeout = 2 * time.Second
		dead, link := testredis.New(t), faultlink.New(t, s.addrs[1])
		dead.Kill()
		lockVia := func(second string, opts ...leasehold.Option) subject {
			var rdbs []redis.UniversalClient
			for _, addr := range []string{s.addrs[0], second, dead.Addr()} {
				rdbs = append(rdbs, s.dial(redis.UniversalOptions{Addrs: []string{addr}}))
			}
			c := s.clientOn(rdbs, opts...)
			s.named(c, "warm-up").isFree()
			return s.lock(c)
		}
		l := lockVia(link.Addr(), leasehold.WithTimeout(timeout))
		link.Silence(faultlink.Replies)
		call := l.start(t.Context(), 0, longLease)
		eventually(t, "it is granted", func() bool { return len(l.owners()) == 1 })
		sever(link)
		call.failed(leasehold.ErrUnavailable)
		time.Sleep(3 * timeout)
		link.Resume()
		lockVia(s.addrs[1]).enter().release()
	})
}

func TestASplitVoteStandsIfItsRecountGoesUnanswered(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		c, links := s.linkedToAll(leasehold.WithTimeout(4 * time.Second))
		l := s.lock(c)
		l.seat(0, ownerX)
		l.seat(1, ownerY)
		// holdSecond keeps each server from the second request of an operation.
		holdSecond := func(op string) {
			for _, link := range links {
				n, match := 0, sends(op)
				t.Cleanup(link.HoldRequest(func(request []byte) bool {
					if !match(request) {
						return false
					}
					n++
					return n == 2
				}).Release)
			}
		}
		holdSecond("peek")
		locked, err := c.Mutex(lockName).IsLocked(t.Context())
		require.NoError(t, err)
		assert.True(t, locked)
		holdSecond("take")
		l.isBusy()
	})
}

func TestForceUnlockOnAQuorumFollowsARenamedOwner(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		onCall, links := s.linkedToAll(withPatience)
		l := s.lock(s.client(), leasehold.MinHold(longLease))
		h := l.holdEverywhere()
		var late []*faultlink.Rule
		for _, link := range links {
			late = append(late, link.HoldRequest(sends("force")))
		}
		answer := make(chan bool, 1)
		go func() {
			broke, err := onCall.Mutex(lockName).ForceUnlock(t.Context())
			assert.NoError(t, err)
			answer <- broke
		}()
		for _, rule := range late {
			receive(t, rule.Fired())
		}
		l.release(h)
		for _, rule := range late {
			rule.Release()
		}
		assert.True(t, receive(t, answer))
		s.rival().isFree()
	})
}

func TestALateForceUnlockLeavesAQuorumsSuccessorAlone(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
		onCall, link := s.linkedAt(2, withPatience)
		l := s.rival()
		l.seat(0, ownerX)
		l.seat(1, ownerX)
		late := link.HoldRequest(sends("force"))
		broke, err := onCall.Mutex(lockName).ForceUnlock(t.Context())
		require.NoError(t, err)
		require.True(t, broke)

		// A rival's losing share leaves the successor a bare majority.
		vacate := l.seat(1, ownerY)
		_, h := l.hold(longLease)
		arrive(t, late)
		vacate()
		s.rival().isBusy()
		l.release(h)
	})
}
