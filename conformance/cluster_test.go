package conformance

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(other T) bool { return other == one })
}

func clusterAccess(c *testredis.Cluster) rig.Access {
	return rig.Access{Topology: rig.Cluster, Addrs: c.Addrs()}
}

func TestHoldsAndWaitersLiveThroughResharding(t *testing.T) {
	t.Parallel()
	const lease = 9 * time.Second
	d := rig.NewSharded(t)
	a, b := d.Access().Client(t, inOneSlot, leasehold.WithLease(lease)), d.Access().Client(t, inOneSlot)
	contests := contendInQueue(t, "", a, b)
	opened := awaitLatch(t, a, b, "latch")
	for range 2 {
		m, err := d.BeginMigration(oneSlot, nil)
		require.NoError(t, err)
		require.NoError(t, m.Finish())
		d.AwaitOwner(m.Slot, m.To)
		awaitInbox(t, m.To, "")
		awaitRenewal(t, lease, contests)
	}
	handOff(t, contests)
	opened()
}

// A migration moves a slot's keys a few at a time, and may stop between any two.
var splits = []struct {
	name  string
	torn  bool // the lock's keys end up on both nodes
	moved func(hash string, keys []string) []string
}{
	{"no key moved", false, func(string, []string) []string { return nil }},
	{"the hash moved", true, func(hash string, _ []string) []string { return []string{hash} }},
	{"all but the hash moved", true, func(hash string, keys []string) []string { return without(keys, hash) }},
	{"every key moved", false, func(_ string, keys []string) []string { return keys }},
}

// outlastMigration leaves the slot of each kind of lock half moved, in each way,
// for longer than a lease. With a nil to, each goes to any other primary.
//
// A mutex is renewed in its hash alone. The other kinds need all their keys on
// one node, so a torn one runs out: its holder is told, and its waiter follows.
func outlastMigration(t *testing.T, d *rig.Sharded, access rig.Access, to *testredis.Server) {
	const lease = 12 * time.Second
	a, b := access.Client(t, leasehold.WithLease(lease)), access.Client(t)
	var (
		kept, torn []contest
		migrations []*testredis.Migration
	)
	for _, split := range splits {
		for _, c := range contendInQueue(t, split.name+": ", a, b) {
			info, err := a.Inspect(t.Context(), c.name)
			require.NoError(t, err)
			m, err := d.BeginMigration(info.Key, to)
			require.NoError(t, err)
			migrations = append(migrations, m)
			keys, err := m.Remaining()
			require.NoError(t, err)
			if moved := split.moved(info.Key, keys); len(moved) > 0 {
				require.NoError(t, m.Move(moved...))
			}
			if split.torn && info.Kind != leasehold.KindMutex {
				torn = append(torn, c)
			} else {
				kept = append(kept, c)
			}
		}
	}
	for end := time.Now().Add(lease); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		for _, c := range torn {
			require.True(t, c.waiter.waiting() || c.hold.Err() != nil, "the waiter for %s has not waited for its holder", c.name)
		}
	}
	awaitRenewal(t, lease, kept)
	for _, c := range kept {
		assert.True(t, c.waiter.waiting(), "the waiter for %s has stopped waiting", c.name)
	}
	for _, c := range torn {
		assert.ErrorIs(t, c.hold.Err(), leasehold.ErrLost)
	}

	// One new owner at a time: two that take slots at once can pick one epoch.
	for _, owner := range d.Primaries {
		for _, m := range migrations {
			if m.To == owner {
				require.NoError(t, m.Finish())
			}
		}
		for _, m := range migrations {
			if m.To == owner {
				d.AwaitOwner(m.Slot, owner)
			}
		}
	}
	awaitRenewal(t, lease, kept)
	handOff(t, kept)
	for _, c := range torn {
		assert.NoError(t, c.waiter.entered(t).Unlock())
	}
}

func TestSlotLeftHalfMigrated(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	outlastMigration(t, d, d.Access(), nil)
}

// go-redis has no client for such a node, so the Client must log in by itself.
func TestSlotLeftHalfMigratedToANewNode(t *testing.T) {
	t.Parallel()
	d := rig.NewSharded(t)
	access := d.Access()
	node, err := d.AddPrimary()
	require.NoError(t, err)
	access = admit(t, access, clusterACL(t), d.Nodes()...)
	outlastMigration(t, d, access, node)
	assertNothingDenied(t, node)
	assert.Contains(t, rig.Admin(node).ClientList(t.Context()).Val(), "user="+access.Username)
}

func TestFrozenShardHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	// The shard is never given up on, and nor are the calls that wait for it. So
	// the others can only finish if they wait behind none of them.
	d := testredis.NewCluster(t, 3, false, "--cluster-node-timeout", "600000")
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: d.Addrs(), ReadTimeout: time.Hour})
	const lease = 6 * time.Second
	c := rig.Own(t, []redis.UniversalClient{rdb}, leasehold.WithTimeout(time.Hour), leasehold.WithLease(lease))
	frozen := d.Primaries[0]
	var slow, quick []string
	for i := range 150 {
		name := strconv.Itoa(i)
		_, primary, err := d.Locate(c.Mutex(name).Key())
		require.NoError(t, err)
		if primary == frozen {
			slow = append(slow, name)
		} else {
			quick = append(quick, name)
		}
	}
	take(t, mutex, c, slow[0])
	held := []contest{{name: quick[0], hold: take(t, mutex, c, quick[0])}}
	require.NoError(t, frozen.Freeze())
	t.Cleanup(frozen.Kill) // before the Client's Close, which would wait for it

	var stuck []*waiter
	for i, name := range slow[1:] {
		stuck = append(stuck, wait(t, mutex, c, name))
		require.NoError(t, wait(t, mutex, c, quick[1+i%(len(quick)-1)]).entered(t).Unlock())
	}
	awaitRenewal(t, lease, held)
	for _, w := range stuck {
		require.True(t, w.waiting())
	}
	require.NoError(t, frozen.Thaw())
	for _, w := range stuck {
		w.entered(t)
	}
}

// A cluster of one node stands in for a proxy: it serves every slot at one
// address, and refuses a script whose keys are in several.
func TestPlainClientMeetsCrossSlot(t *testing.T) {
	t.Parallel()
	const lease = 6 * time.Second
	node := testredis.NewCluster(t, 1, false).Primaries[0]
	a, b := rig.Direct(node).Client(t, leasehold.WithLease(lease)), rig.Direct(node).Client(t)

	_, h, err := a.MultiMutex([]string{"a", "b", "c"}).TryLock(t.Context(), 0, leasehold.AutoRenew)
	require.NoError(t, err)
	require.NotEmpty(t, rig.Info(node, "errorstats", "errorstat_CROSSSLOT"))
	require.NoError(t, h.Unlock())
	contests := contendInQueue(t, "", a, b)
	awaitRenewal(t, lease, contests)
	handOff(t, contests)
	awaitNoLocks(t, node)
}

func TestOddNamesOnACluster(t *testing.T) {
	t.Parallel()
	d := testredis.NewCluster(t, 3, false)
	names := []string{
		"a", "a{b", "a{}b", "a}b", "}a", "{a}b", "{a}", "{}", "{", "}", "{}{a}", "a%7Bb", "%", "a}:queue",
		"a b", "a\r\nb", "\x00", "\xff\xfe", "*", "注文",
	}
	for _, prefix := range []string{"lock:", "", "{app}:", "a{b:", "a}b:"} {
		a, b := clusterAccess(d).Client(t, leasehold.WithPrefix(prefix)), clusterAccess(d).Client(t, leasehold.WithPrefix(prefix))
		for _, k := range kinds {
			var contests []contest
			for _, name := range names {
				_, h, err := k.hold(t.Context(), a, name, 0)
				require.NoError(t, err, "%s %q under %q", k.name, name, prefix)
				contests = append(contests, contest{name, h, wait(t, k.rival, b, name)})
			}
			for _, name := range names {
				awaitQueue(t, a, name, 1)
			}
			handOff(t, contests)
		}
	}
	awaitNoLocks(t, d.Nodes()...)
}

func TestClientsThatCanGrantTwiceAreRefused(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 3)
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": servers[0].Addr(), "b": servers[1].Addr()}})
	defer ring.Close()
	multiDB, err := redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{Clients: []redis.MultiDBClientConfig{
		{Options: &redis.Options{Addr: servers[0].Addr()}}, {Options: &redis.Options{Addr: servers[1].Addr()}},
	}})
	require.NoError(t, err)
	defer multiDB.Close()

	for name, rdb := range map[string]redis.UniversalClient{"Ring": ring, "MultiDBClient": multiDB} {
		_, alone := leasehold.New(rdb)
		_, among := leasehold.NewQuorum([]redis.UniversalClient{servers[1].Client(), rdb, servers[2].Client()})
		for _, err := range []error{alone, among} {
			assert.ErrorIs(t, err, leasehold.ErrInvalid)
			assert.ErrorContains(t, err, name)
			assert.ErrorContains(t, err, "NewQuorum")
		}
	}
}

// These options send reads to replicas, where a lock's script must not go.
func TestClientsThatReadFromReplicas(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) (rig.Replicated, redis.UniversalClient){
		"ClusterClient": func(t *testing.T) (rig.Replicated, redis.UniversalClient) {
			d := rig.NewSharded(t)
			return d, redis.NewClusterClient(&redis.ClusterOptions{Addrs: d.Addrs(), RouteRandomly: true})
		},
		"FailoverClusterClient": func(t *testing.T) (rig.Replicated, redis.UniversalClient) {
			d := rig.NewWatched(t)
			return d, redis.NewFailoverClusterClient(&redis.FailoverOptions{
				MasterName: testredis.MasterName, SentinelAddrs: d.Addrs(), RouteRandomly: true,
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, rdb := start(t)
			c := rig.Own(t, []redis.UniversalClient{rdb}, inOneSlot)
			contests := contendInQueue(t, "", c, c)
			s := d.Shard(oneSlot)
			awaitDurable(t, s)
			resume := d.Stall(s)
			assert.ErrorIs(t, try(t, mutex, rig.Own(t, []redis.UniversalClient{rdb}, inOneSlot, strict), "stalled"), leasehold.ErrUnavailable)
			s.Primary.Kill()
			d.AwaitPromotion(s)
			resume()
			awaitRenewal(t, defaultLease, contests)
			handOff(t, contests)
		})
	}
}
