package leasehold_test

import (
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

var quorumKinds = []lockKind{asMutex, asMulti}

// Owners that no Client of a test has.
const (
	ownerX = "00000000-0000-0000-0000-000000000000:1"
	ownerY = "00000000-0000-0000-0000-000000000000:2"
)

// linkedAt returns a Client that reaches one server of the quorum through a link.
func (s scene) linkedAt(server int, opts ...leasehold.Option) (*leasehold.Client, *faultlink.Link) {
	rdbs, link := s.connect(), faultlink.New(s.t, s.addrs[server])
	rdbs[server] = s.dial(redis.UniversalOptions{Addrs: []string{link.Addr()}})
	c := s.clientOn(rdbs, opts...)
	s.named(c, "warm-up").isFree()
	s.drains()
	return c, link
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
		_, h := a.hold(longLease)
		eventually(t, "every server has the lock", func() bool { return s.rdbs[2].Exists(t.Context(), a.keys[0]).Val() == 1 })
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
		c, link := s.linkedAt(0, leasehold.WithTimeout(patience))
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
	for op, look := range map[string]func(*testing.T, *leasehold.Client) (bool, error){
		"peek": func(t *testing.T, c *leasehold.Client) (bool, error) { return c.Mutex(lockName).IsLocked(t.Context()) },
		"inspect": func(t *testing.T, c *leasehold.Client) (bool, error) {
			info, err := c.Inspect(t.Context(), lockName)
			return len(info.Holders) > 0, err
		},
	} {
		runScenes(t, "/"+op, []lockKind{asMutex}, []topology{onQuorum}, func(t *testing.T, s scene) {
			c, link := s.linkedAt(0, leasehold.WithTimeout(patience))
			l := s.lock(c)
			vacate := l.seat(0, ownerX)
			l.seat(1, ownerY)

			asked, answer := countOps(link, op), make(chan bool, 1)
			go func() {
				held, err := look(t, c)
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
		vacateX, vacateY := l.seat(0, ownerX), l.seat(1, ownerY)
		l.isBusy()
		if s.kind == asMutex {
			locked, err := c.Mutex(lockName).IsLocked(t.Context())
			require.NoError(t, err)
			assert.True(t, locked)
		}
		vacateX()
		vacateY()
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
			rdbs := s.connect()
			for i, addr := range s.addrs {
				if i != near {
					link := faultlink.New(t, addr)
					link.SetLatency(10 * time.Millisecond)
					rdbs[i] = s.dial(redis.UniversalOptions{Addrs: []string{link.Addr()}})
				}
			}
			c := s.clientOn(rdbs, leasehold.WithTimeout(patience))
			s.named(c, "warm-up").isFree()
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
