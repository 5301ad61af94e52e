package conformance

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// These tests replace a primary under load. Whatever else happens, no two holds
// overlap and tokens rise.

// twoPrimaries is how long the tests leave an old primary writable. It outlasts
// the holder's trust and the grace twice over, and then a long hold's first renewal.
const twoPrimaries = 22 * time.Second

// The old primary stays writable for about 11 s, and a second replica follows it for a while.
func TestSentinelFailoverByCommand(t *testing.T) {
	onEachLayout(t, withOneAndTwo(rig.Sentinel), func(t *testing.T, s site) {
		w, old, l := s.parts[0], s.shards()[0], s.load()
		commanded := l.now()
		w.Promote(old)
		time.Sleep(grace + time.Second)
		l.assertNoneCameBack(s.client())
		awaitInfo(t, old.Primary, "role", "slave")
		l.awaitGrants()

		l.assertExclusive()
		l.assertServed(failoverDelay)
		l.assertKept(commanded)
		awaitNoLocks(t, w.Shard("").Primary)
	})
}

// Of two plain or cluster replicas only one stalls, and that one is promoted.
// Sentinels would choose the other, so there both stall.
func TestPrimaryDiesAndAStalledReplicaIsPromoted(t *testing.T) {
	onEachLayout(t, everyLayout, func(_ *testing.T, s site) {
		l, shards := s.load(), s.shards()
		var resumes []func()
		for i, d := range s.parts {
			if _, watched := d.(*rig.Watched); !watched {
				shards[i] = shards[i].WithoutSpare()
			}
			resumes = append(resumes, d.Stall(shards[i]))
		}
		time.Sleep(3 * time.Second)
		for i, d := range s.parts {
			shards[i].Primary.Kill()
			d.AwaitPromotion(shards[i])
			resumes[i]()
		}
		l.awaitGrants()
		time.Sleep(2 * time.Second)
		l.assertNoneCameBack(s.client())
		l.assertExclusive()
		l.assertSomeLost()
	})
}

func TestServerRestartsEmpty(t *testing.T) {
	restart := func(t *testing.T, l *load, servers ...*testredis.Server) {
		for _, s := range servers {
			require.NoError(t, s.Restart())
		}
		l.awaitGrants()
		time.Sleep(2 * time.Second)
		l.assertExclusive()
		l.assertSomeLost()
	}
	t.Parallel()
	t.Run("alone", func(t *testing.T) {
		onOneAndOnAQuorum(t, func(t *testing.T, servers []*testredis.Server, kinds []kind) {
			access := rig.Direct(servers...)
			restart(t, startLoad(t, kinds, access.Client(t), access.Client(t)), servers...)
		})
	})
	// It comes back as the primary, and its replicas copy its emptiness.
	t.Run("replicated", func(t *testing.T) {
		onEachLayout(t, []layout{{rig.Plain, 1}, {rig.Plain, 2}, {rig.Sentinel, 1}}, func(t *testing.T, s site) {
			restart(t, s.load(), s.shards()[0].Primary)
		})
	})
}

// One Client keeps its connections to the old primary, which a second replica
// goes on following. One has to dial again. The third loses every connection in
// the middle, so until then its pool may lead to both servers.
func TestAddressMovesAndTheOldPrimaryStaysWritable(t *testing.T) {
	onEachLayout(t, append(withOneAndTwo(rig.Plain), layout{rig.Quorum, 1}), func(t *testing.T, s site) {
		early, earlyAddresses := s.access()
		late, lateAddresses := s.access()
		l := startLoad(t, s.kinds, s.client(), early.Client(t, inOneSlot), late.Client(t, inOneSlot))
		shards := s.shards()
		for i, d := range s.parts {
			d.Promote(shards[i])
		}
		each(earlyAddresses, (*faultlink.Link).Cut)
		time.Sleep(grace + 3*time.Second)
		each(lateAddresses, (*faultlink.Link).Cut)
		time.Sleep(twoPrimaries - grace - 3*time.Second)
		l.awaitGrants(1, 2)
		for _, shard := range shards {
			require.True(t, rig.IsPrimary(shard.Primary))
		}
		l.assertExclusive()
	})
}

// cutOff returns a Client, and a function that silences its links to some servers until mend.
func cutOff(t *testing.T, a rig.Access, all, from []*testredis.Server, opts ...leasehold.Option) (c *leasehold.Client, cut, mend func()) {
	a, links := a.Linked(t, all...)
	onEach := func(do func(*faultlink.Link)) func() {
		return func() {
			for _, server := range from {
				do(links[server])
			}
		}
	}
	return a.Client(t, append(opts, inOneSlot)...), onEach(func(l *faultlink.Link) { l.Silence(faultlink.Both) }), onEach((*faultlink.Link).Resume)
}

// Under Sentinel, one of the three stays with the primary, and so does a plain Client.
func TestPrimaryAndClientsAreCutOff(t *testing.T) {
	onEachLayout(t, withOneAndTwo(rig.Sentinel, rig.Cluster), func(t *testing.T, s site) {
		d, old := s.parts[0].(rig.Divisible), s.shards()[0]
		_, watched := d.(*rig.Watched)
		inside, outside := rig.Sides(d, old)
		var (
			clients     []*leasehold.Client
			cuts, mends []func()
		)
		// Each Client's rival is the next, which is on the other side.
		add := func(a rig.Access, from []*testredis.Server) {
			c, cut, mend := cutOff(t, a, d.Servers(), from)
			clients, cuts, mends = append(clients, c), append(cuts, cut), append(mends, mend)
		}
		within, beyond := d.Access(), d.Access()
		if watched {
			// go-redis never gives up on a sentinel that has fallen silent, so each starts on its own side.
			within.Addrs, beyond.Addrs = []string{inside[1].Addr()}, without(beyond.Addrs, inside[1].Addr())
		}
		add(within, outside)
		add(beyond, inside)
		if watched {
			add(rig.Direct(old.Primary), nil)
			add(beyond, inside)
		}
		l := startLoad(t, kinds, clients...)

		var long <-chan time.Time
		heal := rig.Partition(d, old, func() {
			each(cuts, func(cut func()) { cut() })
			rig.Do(t, old.Primary, "config", "set", "repl-timeout", 3)
			long = time.After(twoPrimaries)
		})
		awaitInfo(t, old.Primary, "connected_slaves", "0")
		l.awaitGrants(1)
		<-long
		require.True(t, rig.IsPrimary(old.Primary))
		if watched {
			rig.Do(t, old.Primary, "config", "resetstat")
			stranded := map[string]*leasehold.Client{"failover": clients[0], "plain": clients[2], "new": rig.Direct(old.Primary).Client(t, inOneSlot)}
			each(slices.Collect(maps.Keys(stranded)), func(name string) {
				err := try(t, mutex, stranded[name], name)
				assert.ErrorIs(t, err, leasehold.ErrUnavailable, name)
				assert.ErrorContains(t, err, "still the primary", name)
			})
		}

		rig.Do(t, old.Primary, "config", "set", "repl-timeout", 60)
		heal()
		each(mends, func(mend func()) { mend() })
		d.Settle()
		l.awaitGrants(0, 1)
		l.cancel() // the plain Client now has a replica, and would wait for ever
		l.assertExclusive()
	})
}
