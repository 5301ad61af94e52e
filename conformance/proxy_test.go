package conformance

import (
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/mockproxy"
	"github.com/leasehold/leasehold/internal/testredis"
)

// behindProxy returns a Client that reaches two shards through a proxy that routes by
// the first key, and for each shard some names that it has.
func behindProxy(t *testing.T, shards []*testredis.Server, opts ...leasehold.Option) (c *leasehold.Client, names [2][]string) {
	proxy := mockproxy.New(t, mockproxy.ByFirstKey(shards[0].Addr(), shards[1].Addr()))
	c = rig.Access{Topology: rig.Plain, Addrs: []string{proxy.Addr()}}.Client(t, opts...)
	for i := range 40 {
		shard := mockproxy.ShardOf(c.Mutex(strconv.Itoa(i)).Key(), 2)
		names[shard] = append(names[shard], strconv.Itoa(i))
	}
	return c, names
}

// graces returns the keys that mark a grace on s.
func graces(t *testing.T, s *testredis.Server) []string {
	keys, err := rig.Admin(s).Keys(t.Context(), "*"+recordStem+"*:grace").Result()
	require.NoError(t, err)
	return keys
}

func TestAnotherShardsAnswerIsNoFailover(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *testredis.Server{
		"alone":         func(t *testing.T) *testredis.Server { return testredis.New(t) },
		"with replicas": func(t *testing.T) *testredis.Server { return testredis.NewPair(t).Primary },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const lease = 6 * time.Second
			var log journal
			shards := []*testredis.Server{start(t), start(t)}
			c, names := behindProxy(t, shards, leasehold.WithLease(lease), log.option())
			var held []contest
			for i := range 10 {
				for shard, s := range shards {
					held = append(held, contest{name: names[shard][i], hold: take(t, mutex, c, names[shard][i])})
					require.Empty(t, graces(t, s))
				}
			}
			awaitRenewal(t, lease, held)
			for _, s := range shards {
				assert.Empty(t, graces(t, s))
			}
			for _, one := range held {
				require.NoError(t, one.hold.Unlock()) // Close would wait for the replicas on their behalf.
			}
			assertWarnings(t, c, &log)
		})
	}
}

func TestARestartedShardGetsAGrace(t *testing.T) {
	t.Parallel()
	shards := rig.Independent(t, 2)
	c, names := behindProxy(t, shards)
	lost, kept := take(t, mutex, c, names[0][0]), take(t, mutex, c, names[1][0])
	time.Sleep(3 * time.Second) // Uptime comes in whole seconds, and must show that the shard is newer than the Client.
	require.NoError(t, shards[0].Restart())

	next := wait(t, mutex, c, names[0][0])
	rig.Await(t, "a grace", func() error { return rig.Want(len(graces(t, shards[0])) > 0, "none") })
	assert.NoError(t, try(t, mutex, c, names[1][1]))
	assert.True(t, next.waiting())
	assert.Empty(t, graces(t, shards[1]))
	next.entered(t)
	assert.ErrorIs(t, lost.Err(), leasehold.ErrLost)
	assert.NoError(t, kept.Unlock())
}

func TestAWrappedClusterClientIsProtectedFromAFailover(t *testing.T) {
	t.Parallel()
	type wrapper struct{ redis.UniversalClient }
	d := rig.NewSharded(t)
	open := func(opts ...leasehold.Option) *leasehold.Client {
		return rig.Own(t, []redis.UniversalClient{&wrapper{wrapper{d.Access().Redis()[0]}}}, append(opts, inOneSlot)...)
	}
	a, b, s := open(), open(), d.Shard(oneSlot)
	require.NoError(t, take(t, mutex, open(strict), "acknowledged").Unlock())
	require.NoError(t, take(t, mutex, a, "warm").Unlock())
	reach(t, b, "warm")
	awaitDurable(t, s)

	resume := d.Stall(s)
	assert.ErrorIs(t, try(t, mutex, open(strict), "unacknowledged"), leasehold.ErrUnavailable)
	h := take(t, mutex, a, "lost")
	s.Primary.Kill()
	d.Promote(s)
	resume()
	require.Zero(t, rig.Admin(s.Replica).Exists(t.Context(), a.Mutex("lost").Key()).Val(), "the failover has not lost the grant")
	take(t, mutex, b, "lost")
	assert.ErrorIs(t, h.Err(), leasehold.ErrLost, "two holders")
}
