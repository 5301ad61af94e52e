package conformance

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A slotMover moves the slots of some hash tags from one primary to another.
type slotMover func(t *testing.T, c *testredis.Cluster, tags []string, to *testredis.Server, meanwhile func())

func keyByKey(t *testing.T, c *testredis.Cluster, tags []string, to *testredis.Server, meanwhile func()) {
	for _, tag := range tags {
		m, err := c.BeginMigration(tag, to)
		require.NoError(t, err)
		keys, err := m.Remaining()
		require.NoError(t, err)
		for i := 0; i < len(keys); i += 2 {
			require.NoError(t, m.Move(keys[i]))
		}
		require.NoError(t, m.Finish())
		meanwhile()
	}
}

// atomically uses the migration of Redis 8.4 or that of Valkey 9. Both copy a slot
// while its old node goes on writing to it, and then pass on those writes.
func atomically(t *testing.T, c *testredis.Cluster, tags []string, to *testredis.Server, meanwhile func()) {
	var (
		ctx    = t.Context()
		ranges []any
		from   *testredis.Server
	)
	for _, tag := range tags {
		slot, owner, err := c.Locate(tag)
		require.NoError(t, err)
		ranges, from = append(ranges, slot, slot), owner
	}
	rig.Do(t, from, "config", "set", "rdb-key-save-delay", 200) // The copy lasts long enough for many writes.
	err := rig.Admin(to).Do(ctx, append([]any{"cluster", "migration", "import"}, ranges...)...).Err()
	if err != nil {
		id := rig.Admin(to).ClusterMyID(ctx).Val()
		err = errors.Join(err, rig.Admin(from).Do(ctx, append(append([]any{"cluster", "migrateslots", "slotsrange"}, ranges...), "node", id)...).Err())
		if failures := strings.Split(err.Error(), "\n"); len(failures) == 2 {
			require.Equal(t, 2, strings.Count(strings.ToLower(err.Error()), "unknown subcommand"), "%v", err)
			t.Skip("this server has no atomic slot migration")
		}
	}
	meanwhile()
}

// scriptCalls counts those that the cluster has run.
func scriptCalls(t *testing.T, c *testredis.Cluster) (calls int64) {
	for _, node := range c.Primaries {
		var n int64
		_, _ = fmt.Sscanf(rig.Admin(node).InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_evalsha"), "calls=%d", &n) // It is 0 before the first.
		calls += n
	}
	return calls
}

// Under load one script call has keys of many slots, which it does not declare.
// This test is not parallel, since its load would upset the leases of others.
func TestCallsAcrossSlotsStayExclusiveThroughMigrations(t *testing.T) {
	for name, move := range map[string]slotMover{"key by key": keyByKey, "atomically": atomically} {
		t.Run(name, func(t *testing.T) {
			cluster := testredis.NewCluster(t, 3, false, "--cluster-node-timeout", "15000")
			access := rig.Access{Topology: rig.Cluster, Addrs: cluster.Addrs()}
			// Each tag is a slot of the first primary, and most names are in one of them.
			var tags []string
			for i := 0; len(tags) < 6; i++ {
				if _, owner, err := cluster.Locate("{" + strconv.Itoa(i) + "}"); err == nil && owner == cluster.Primaries[0] {
					tags = append(tags, "{"+strconv.Itoa(i)+"}")
				}
			}
			load := startSlotLoad(t, cluster, access, tags)
			load.awaitMore()

			before, cycles := scriptCalls(t, cluster), load.cycles.Load()
			load.awaitMore()
			assert.Less(t, scriptCalls(t, cluster)-before, load.cycles.Load()-cycles, "script calls, where each cycle has two operations")

			for _, to := range []*testredis.Server{cluster.Primaries[1], cluster.Primaries[0]} {
				move(t, cluster, tags[:3], to, load.awaitMore)
				rig.Await(t, "the slots to have moved", func() (err error) {
					for _, node := range cluster.Primaries {
						for _, tag := range tags[:3] {
							err = errors.Join(err, rig.Want((rig.Admin(node).Exists(t.Context(), tag).Err() == nil) == (node == to), tag))
						}
					}
					return err
				})
				load.awaitMore()
			}
			load.check(cluster.Client())
		})
	}
}

// A slotLoad is two Clients that contend for names in chosen slots.
type slotLoad struct {
	t      *testing.T
	cycles atomic.Int64
	stop   func()
	inside sync.Map // It has the names that are held.
	kept   sync.Map // It has the keys of holds that are never released.
}

func startSlotLoad(t *testing.T, cluster *testredis.Cluster, access rig.Access, tags []string) *slotLoad {
	clients := []*leasehold.Client{warm(t, access), warm(t, access)}
	// A name's slot cannot be chosen, so names are sought.
	slots := map[int]bool{}
	for _, tag := range tags {
		slot, _, err := cluster.Locate(tag)
		require.NoError(t, err)
		slots[slot] = true
	}
	var names []string
	for i := 0; len(names) < 3000; i++ {
		if name := strconv.Itoa(i); slots[slotOf(name)] {
			names = append(names, name)
		}
	}

	l := &slotLoad{t: t}
	var (
		wg   sync.WaitGroup
		next atomic.Int64
		over atomic.Bool
	)
	l.stop = func() { over.Store(true); wg.Wait() }
	t.Cleanup(l.stop)
	const contended = 300
	for i := range 128 {
		c, random := clients[i%2], rand.New(rand.NewPCG(16, uint64(i)))
		wg.Go(func() {
			for !over.Load() && !t.Failed() {
				if n := random.IntN(contended); random.IntN(100) > 0 {
					l.cycle([]locker{mutex, mutex, fenced, writer}[n%4], c, names[n])
				} else if n := contended + int(next.Add(1)); n < len(names) {
					l.keep(c, names[n])
				}
			}
		})
	}
	return l
}

// slotOf is the cluster's CRC16 of a hash tag.
func slotOf(tag string) int {
	var crc uint16
	for _, b := range []byte(tag) {
		crc ^= uint16(b) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
	}
	return int(crc % 16384)
}

// cycle may be refused, since a lock cannot be used while its keys are on two nodes.
func (l *slotLoad) cycle(lock locker, c *leasehold.Client, name string) {
	_, h, err := lock(l.t.Context(), c, name, 50*time.Millisecond)
	if err != nil {
		assert.True(l.t, errors.Is(err, leasehold.ErrBusy) || errors.Is(err, leasehold.ErrUnavailable) || l.t.Context().Err() != nil, "%v", err)
		return
	}
	_, twice := l.inside.LoadOrStore(name, true)
	assert.False(l.t, twice, "two holders of %s", name)
	time.Sleep(time.Millisecond)
	l.inside.Delete(name)
	assert.NotErrorIs(l.t, h.Unlock(), leasehold.ErrLost)
	l.cycles.Add(1)
}

func (l *slotLoad) keep(c *leasehold.Client, name string) {
	if _, _, err := c.Mutex(name).TryLock(context.Background(), 0, time.Hour); err == nil {
		l.kept.Store(c.Mutex(name).Key(), true)
	}
}

func (l *slotLoad) awaitMore() {
	goal := l.cycles.Load() + 3000
	rig.Await(l.t, "more cycles", func() error { return rig.Want(l.cycles.Load() >= goal || l.t.Failed(), l.cycles.Load()) })
}

// check finds each lock that was kept where Redis routes its key.
func (l *slotLoad) check(rdb *redis.ClusterClient) {
	l.stop()
	kept := 0
	for key := range l.kept.Range {
		kept++
		assert.Equal(l.t, int64(1), rdb.HLen(l.t.Context(), key.(string)).Val(), key)
	}
	assert.Greater(l.t, kept, 100)
}

func TestAHandOffStaysWithinItsShard(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 3, false)
	access := rig.Access{Topology: rig.Cluster, Addrs: cluster.Addrs()}
	a, b := warm(t, access), warm(t, access)
	key := a.Mutex("name").Key()
	_, node, err := cluster.Locate(key)
	require.NoError(t, err)
	if rig.Admin(node).PubSubShardChannels(t.Context(), "*").Err() != nil {
		t.Skip("this server has no sharded channels")
	}
	for _, lock := range []locker{mutex, writer} {
		h, entered := take(t, lock, a, "name"), make(chan error)
		go func() {
			_, next, err := lock(t.Context(), b, "name", leasehold.Forever)
			entered <- errors.Join(err, next.Unlock())
		}()
		rig.Await(t, "the waiter to listen", func() error {
			channels := rig.Admin(node).PubSubShardChannels(t.Context(), "*").Val()
			return rig.Want(len(channels) == 1 && rig.Admin(node).ZCard(t.Context(), key+":queue").Val() == 1, channels)
		})
		require.NoError(t, h.Unlock())
		require.NoError(t, <-entered)
	}
	stats := rig.Admin(node).InfoMap(t.Context(), "commandstats")
	assert.Contains(t, stats.Item("Commandstats", "cmdstat_spublish"), "calls=2,")
	assert.Empty(t, stats.Item("Commandstats", "cmdstat_publish"))
	rig.Await(t, "the channel to be left", func() error {
		channels := rig.Admin(node).PubSubShardChannels(t.Context(), "*").Val()
		return rig.Want(len(channels) == 0, channels)
	})
}

// The server's record goes in the first of some slots that its node has.
func TestAnUnassignedSlotDoesNotTurnOffTheFailoverRules(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 3, false)
	for _, node := range cluster.Primaries {
		rig.Do(t, node, "cluster", "delslots", slotOf("0"))
	}
	var log journal
	c := rig.Access{Topology: rig.Cluster, Addrs: cluster.Addrs()}.Client(t, log.option())
	require.NoError(t, take(t, mutex, c, "name").Unlock())
	require.NoError(t, c.Close())
	assert.Empty(t, log.String())
}
