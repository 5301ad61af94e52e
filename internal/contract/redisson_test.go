package contract

// WithRedisson, with keys written as Java would write them. The tests against
// Redisson itself are in conformance/redisson.

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

var redissonTopologies = []topology{onMiniredis, onRedis, onCluster}

// A javaEnv is an env whose Client has WithRedisson and its default, empty prefix.
type javaEnv struct {
	*env
	c *leasehold.Client
	// name is the test's own, and has no braces.
	name string
}

func besideJava(t *testing.T, topologies []topology, test func(t *testing.T, e javaEnv)) {
	onEach(t, topologies, func(t *testing.T, e *env) {
		c, err := leasehold.New(e.connect()[0], leasehold.WithRedisson(), withPatience,
			leasehold.WithLogger(slog.New(slog.DiscardHandler)))
		require.NoError(t, err)
		t.Cleanup(func() { _ = c.Close() })
		test(t, javaEnv{e, c, e.prefix + "order"})
	})
}

func (e javaEnv) left(key string) time.Duration {
	e.t.Helper()
	ttl, err := e.rdb.PTTL(e.t.Context(), key).Result()
	require.NoError(e.t, err)
	return ttl
}

// javaReader adds a reader whose timeout key has that TTL, or with 0 has gone.
func (e javaEnv) javaReader(timeout time.Duration) (id string) {
	ctx, id := e.t.Context(), uuid.NewString()+":7"
	require.NoError(e.t, e.rdb.HSet(ctx, e.name, "mode", "read", id, 1).Err())
	if timeout > 0 {
		// One reading of the clock, which may run during a script, gives both the same expiry.
		keys := []string{e.name, "{" + e.name + "}:" + id + ":rwlock_timeout:1"}
		const script = `local time = redis.call('time')
			local at = string.format('%d', time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[1])
			redis.call('set', KEYS[2], 1, 'pxat', at)
			if redis.call('pttl', KEYS[1]) < tonumber(ARGV[1]) then redis.call('pexpireat', KEYS[1], at) end
			return 1`
		require.NoError(e.t, e.rdb.Eval(ctx, script, keys, timeout.Milliseconds()).Err())
	}
	return id
}

// javaRenews sets the hash's TTL, as any Java reader's renewal does.
func (e javaEnv) javaRenews(lease time.Duration) {
	require.True(e.t, e.rdb.PExpire(e.t.Context(), e.name, lease).Val())
}

func (e javaEnv) read(lease time.Duration) *leasehold.Hold {
	e.t.Helper()
	_, hold, err := e.c.RWMutex(e.name).TryRLock(e.t.Context(), 0, lease)
	require.NoError(e.t, err)
	return hold
}

// keysLike returns the keys, on every node, that contain text.
func (e javaEnv) keysLike(text string) (keys []string) {
	for _, addr := range e.addrs {
		node := redis.NewClient(&redis.Options{Addr: addr})
		found, err := node.Keys(e.t.Context(), "*"+text+"*").Result()
		require.NoError(e.t, err)
		require.NoError(e.t, node.Close())
		keys = append(keys, found...)
	}
	return keys
}

type redissonTake func(context.Context, time.Duration, time.Duration) (context.Context, *leasehold.Hold, error)

func (e javaEnv) takes(name string, opts ...leasehold.LockOption) map[string]redissonTake {
	return map[string]redissonTake{
		"mutex": e.c.Mutex(name, opts...).TryLock,
		"multi": e.c.MultiMutex([]string{e.prefix + "first", name}, opts...).TryLock,
		"write": e.c.RWMutex(name, opts...).TryLock,
		"read":  e.c.RWMutex(name, opts...).TryRLock,
	}
}

func TestRedissonKeyIsTheBareName(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		assert.Equal(t, "a{b}%", e.c.Mutex("a{b}%").Key())
		assert.Equal(t, "a{b}%", e.c.RWMutex("a{b}%").Key())
		assert.Equal(t, e.prefix+"a", e.client(leasehold.WithRedisson()).Mutex("a").Key())
	})
}

func TestRedissonRefusesWhatJavaDoesNotShare(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx := t.Context()
		refused := func(err error) {
			t.Helper()
			assert.ErrorIs(t, err, leasehold.ErrInvalid)
			assert.ErrorContains(t, err, "not shared with Redisson")
			assert.ErrorContains(t, err, "use a second Client")
		}
		_, _, err := e.c.Semaphore(e.name, 2).Acquire(ctx, 1)
		refused(err)
		refused(e.c.Latch(e.name).Wait(ctx))
		for kind, take := range e.takes(e.name, leasehold.Fenced()) {
			if _, _, err := take(ctx, 0, time.Minute); kind == "multi" {
				assert.ErrorIs(t, err, leasehold.ErrInvalid)
			} else {
				refused(err)
			}
		}
		assert.Empty(t, e.keysLike(e.prefix))
	})
}

func TestRedissonLeavesUsersKeys(t *testing.T) {
	owner := uuid.NewString() + ":1"
	values := [][]any{
		{"set", "cached"},
		{"rpush", owner},
		{"sadd", owner},
		{"zadd", 1, owner},
		{"hset", "total", 1},
		{"hset", "mode", "read"},
		{"hset", "mode", "write", "path", "/tmp"},
		{"hset", "mode", "dark", owner, 1},
		{"hset", "2027-01-02-10-30:15", 7},
		{"hset", owner, "paid"},
		{"hset", owner, 1, "total", 1},
		{"hset", "mode", "read", owner, 1, "total", 1},
	}
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx := t.Context()
		state := func(key string) string {
			return fmt.Sprint(e.rdb.Get(ctx, key).Val(), e.rdb.LRange(ctx, key, 0, -1).Val(), e.rdb.SMembers(ctx, key).Val(),
				e.rdb.ZRangeWithScores(ctx, key, 0, -1).Val(), e.rdb.HGetAll(ctx, key).Val(), e.left(key))
		}
		put := func(key string, value []any) (before string) {
			_, err := e.rdb.TxPipelined(ctx, func(p redis.Pipeliner) error {
				p.Del(ctx, key)
				return p.Do(ctx, append([]any{value[0], key}, value[1:]...)...).Err()
			})
			require.NoError(t, err)
			return state(key)
		}
		for _, value := range values {
			before := put(e.name, value)
			errs := map[string]error{}
			for kind, take := range e.takes(e.name) {
				_, _, errs[kind] = take(ctx, patience, time.Minute)
			}
			_, errs["force"] = e.c.Mutex(e.name).ForceUnlock(ctx)
			_, errs["force rw"] = e.c.RWMutex(e.name).ForceUnlock(ctx)
			_, errs["is locked"] = e.c.RWMutex(e.name).IsLocked(ctx)
			_, errs["break"] = e.c.Break(ctx, e.name, owner)
			_, errs["inspect"] = e.c.Inspect(ctx, e.name)
			for call, err := range errs {
				assert.ErrorIs(t, err, leasehold.ErrInvalid, "%s on %v", call, value)
			}
			for info, err := range e.c.List(ctx, e.name) {
				assert.Fail(t, "listed", "%v: %v, %v", value, info, err)
			}
			require.Equal(t, before, state(e.name), value)

			// The same value, written over a lock that is held.
			for kind, take := range e.takes(e.name + "held") {
				_, hold, err := take(ctx, patience, time.Minute)
				require.NoError(t, err)
				before := put(e.name+"held", value)
				assert.ErrorIs(t, hold.Extend(ctx, time.Hour), leasehold.ErrLost, "%s under %v", kind, value)
				assert.ErrorIs(t, hold.Unlock(), leasehold.ErrLost, "%s under %v", kind, value)
				require.Equal(t, before, state(e.name+"held"), "%s under %v", kind, value)
				require.NoError(t, e.rdb.Del(ctx, e.name+"held").Err())
			}
		}
	})
}

func TestRedissonKnowsJavaOwners(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx := t.Context()
		for _, thread := range []string{"1", "-42", "9223372036854775807"} {
			owner := uuid.NewString() + ":" + thread
			require.NoError(t, e.rdb.HSet(ctx, e.name, owner, 2).Err())
			e.javaRenews(time.Hour)
			_, _, err := e.c.Mutex(e.name).TryLock(ctx, 0, time.Minute)
			require.ErrorIs(t, err, leasehold.ErrBusy)
			broken, err := e.c.Break(ctx, e.name, owner)
			require.NoError(t, err)
			require.True(t, broken)
		}
	})
}

// On 1 Redisson wakes the threads that are parked. Only 0 reaches one that is about to.
func TestRedissonAnnounces(t *testing.T) {
	besideJava(t, oneServer, func(t *testing.T, e javaEnv) {
		ctx := t.Context()
		for kind, take := range e.takes(e.name) {
			channel, want := "redisson_lock__channel:{"+e.name+"}", "0"
			if kind == "read" || kind == "write" {
				channel, want = "redisson_rwlock:{"+e.name+"}", "10"
			}
			sub := e.rdb.Subscribe(ctx, channel)
			_, err := sub.Receive(ctx)
			require.NoError(t, err)
			_, hold, err := take(ctx, 0, time.Minute)
			require.NoError(t, err)
			require.NoError(t, hold.Unlock())
			require.NoError(t, e.rdb.Publish(ctx, channel, ".").Err())
			var heard string
			for messages := sub.Channel(); !strings.HasSuffix(heard, "."); {
				heard += receive(t, messages).Payload
			}
			assert.Equal(t, want+".", heard, kind)
			require.NoError(t, sub.Close())
		}
	})
}

// Redisson cannot use most of these names on a cluster. Go still can.
func TestRedissonNamesWithBraces(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx := t.Context()
		for _, tail := range []string{"", "a{b", "a{}b", "a}b", "{a}b", "{}{a}", "}{"} {
			name := e.name + tail
			for kind, take := range e.takes(name) {
				_, hold, err := take(ctx, patience, time.Minute)
				require.NoError(t, err, "%s %q", kind, name)
				require.NoError(t, hold.Extend(ctx, time.Hour), "%s %q", kind, name)
				require.Greater(t, e.left(name), time.Minute)
				if kind == "read" && !e.cluster {
					stem := name
					if !strings.Contains(name, "{") {
						stem = "{" + name + "}"
					}
					fields := slices.DeleteFunc(e.rdb.HKeys(ctx, name).Val(), func(field string) bool { return field == "mode" })
					require.Greater(t, e.left(stem+":"+fields[0]+":rwlock_timeout:1"), time.Minute, "where Java looks for %q", name)
				}

				rival := e.takes(name)[map[string]string{"mutex": "mutex", "multi": "mutex", "read": "write", "write": "read"}[kind]]
				_, _, err = rival(ctx, 10*time.Millisecond, time.Minute)
				require.ErrorIs(t, err, leasehold.ErrBusy, "%s %q", kind, name)
				require.NoError(t, hold.Unlock())
			}
		}
		eventually(t, "no key is left", func() bool { return len(e.keysLike(e.prefix)) == 0 })
	})
}

// Redisson 3.49 renews only the hash for most of its readers.
func TestRedissonKeepsReaderWithoutTimeoutKey(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		const javaLease = 10 * time.Minute
		ctx, id := t.Context(), e.javaReader(0)
		requireKept := func(lease time.Duration) {
			t.Helper()
			_, _, err := e.c.RWMutex(e.name).TryLock(ctx, 0, time.Minute)
			require.ErrorIs(t, err, leasehold.ErrBusy)
			info, err := e.c.Inspect(ctx, e.name)
			require.NoError(t, err)
			require.Len(t, info.Holders, 1)
			require.Equal(t, id, info.Holders[0].Owner)
			require.InDelta(t, lease, info.Holders[0].Remaining, float64(time.Minute))
			require.InDelta(t, lease, e.left(e.name), float64(time.Minute))
		}
		e.javaRenews(javaLease)
		requireKept(javaLease)
		for i, lease := range []time.Duration{time.Minute, time.Hour} {
			require.NoError(t, e.read(lease).Unlock())
			requireKept(javaLease * time.Duration(i+1))

			hold := e.read(lease)
			e.javaRenews(javaLease * time.Duration(i+2))
			require.NoError(t, hold.Extend(ctx, 2*time.Hour))
			require.NoError(t, hold.Unlock())
			requireKept(javaLease * time.Duration(i+2))
		}
	})
}

func TestRedissonProlongsNoDeadReader(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		hold := e.read(time.Hour)
		e.javaReader(0)
		require.NoError(t, e.read(2*time.Hour).Unlock())
		require.NoError(t, hold.Extend(t.Context(), 3*time.Hour))
		require.NoError(t, hold.Unlock())
		assert.Empty(t, e.keysLike(e.prefix))
	})
}

func TestRedissonDropsLapsedGoReaders(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx, id := t.Context(), e.javaReader(time.Hour)
		e.read(2 * shortLease)
		eventually(t, "only Java's reader has a timeout key", func() bool { return len(e.keysLike(e.name+"*rwlock_timeout")) == 1 })
		require.NoError(t, e.read(time.Minute).Unlock())
		assert.Equal(t, map[string]string{"mode": "read", id: "1"}, e.rdb.HGetAll(ctx, e.name).Val())
	})
}

func TestRedissonReaderRepairsACutLease(t *testing.T) {
	besideJava(t, redissonTopologies, func(t *testing.T, e javaEnv) {
		ctx, hold := t.Context(), e.read(time.Hour)
		assert.WithinDuration(t, time.Now(), hold.Until(), 30*time.Second, "it relies on more than WithLease")
		timeouts := e.keysLike(e.name + "*rwlock_timeout")
		require.Len(t, timeouts, 1)
		require.True(t, e.rdb.PExpire(ctx, timeouts[0], time.Minute).Val())
		e.javaRenews(time.Minute)
		eventually(t, "both TTLs are restored", func() bool {
			return min(e.left(e.name), e.left(timeouts[0])) > 59*time.Minute
		})
		require.NoError(t, hold.Unlock())
	})
}

// Java may have cut its lease to the watchdog's, unseen.
func TestRedissonReaderCutOffTrustsOneLease(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked(leasehold.WithRedisson(), leasehold.WithLease(2*time.Second))
		ctx, _, err := c.RWMutex("order").TryRLock(t.Context(), patience, time.Hour)
		require.NoError(t, err)
		link.Refuse()
		link.Cut()
		assert.ErrorIs(t, causeOf(t, ctx), leasehold.ErrLost)
	})
}

// While a slot moves, a reader's keys can be on the other node. That must not
// look as if the reader had lapsed.
func TestRedissonReadersSurviveASlotMove(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 2, false)
	own := topology{name: "cluster", cluster: true, start: func(*testing.T) []string { return cluster.Addrs() }}
	env := newEnv(t, own)
	e := javaEnv{env, env.client(leasehold.WithRedisson(), leasehold.WithPrefix("")), "order"}
	ctx, java := t.Context(), e.javaReader(time.Hour)
	asking, other := e.read(time.Minute), e.read(time.Minute)
	info, err := e.c.Inspect(ctx, e.name)
	require.NoError(t, err)
	require.Len(t, info.Holders, 3)

	// Everything moves but the second Go reader's record, and Java's timeout key.
	m, err := cluster.BeginMigration(e.name, nil)
	require.NoError(t, err)
	keys, err := m.Remaining()
	require.NoError(t, err)
	require.NoError(t, m.Move(slices.DeleteFunc(keys, func(key string) bool {
		return strings.Contains(key, java) || strings.Contains(key, ":leasehold:") && strings.HasSuffix(key, ":2")
	})...))
	keys, err = m.Remaining()
	require.NoError(t, err)
	require.Len(t, keys, 2)
	e.javaRenews(time.Hour / 2)
	assert.ErrorIs(t, asking.Extend(ctx, 3*time.Minute), leasehold.ErrUnavailable)
	require.NoError(t, m.Finish())

	eventually(t, "the slot is served", func() bool { return asking.Extend(ctx, 3*time.Minute) == nil })
	require.NoError(t, asking.Unlock())
	require.NoError(t, other.Unlock())
	assert.Equal(t, map[string]string{"mode": "read", java: "1"}, e.rdb.HGetAll(ctx, e.name).Val())
	assert.Greater(t, e.left(e.name), 59*time.Minute)
}

// A sharded channel is heard only on the node that has its slot.
func TestRedissonSubscriptionFollowsItsSlot(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 2, false)
	ctx, channel := t.Context(), "redisson_lock__channel:{order}"
	if err := cluster.Primaries[0].Client().PubSubShardNumSub(ctx, channel).Err(); redis.HasErrorPrefix(err, "Unknown subcommand") {
		t.Skip("the server has no sharded channels")
	}
	e := newEnv(t, topology{name: "cluster", cluster: true, start: func(*testing.T) []string { return cluster.Addrs() }})
	mu := e.client(leasehold.WithRedisson(), leasehold.WithPrefix("")).Mutex("order")
	_, hold, err := mu.TryLock(ctx, patience, time.Hour)
	require.NoError(t, err)
	done := make(chan error, 1)
	go func() { done <- mu.Do(ctx, leasehold.Forever, time.Hour, func(context.Context) error { return nil }) }()

	for _, move := range []bool{true, false} {
		_, primary, err := cluster.Locate("order")
		require.NoError(t, err)
		node := primary.Client()
		eventually(t, "the waiter listens there", func() bool { return node.PubSubShardNumSub(ctx, channel).Val()[channel] == 1 })
		if move {
			require.NoError(t, cluster.MoveSlot("order", nil))
		}
	}
	require.NoError(t, hold.Unlock())
	require.NoError(t, receive(t, done))
}

// The rights are those that the docs list.
func TestRedissonAccessControl(t *testing.T) {
	t.Parallel()
	e, _ := privateEnv(t)
	ctx := t.Context()
	grant := func(page string) {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		line := regexp.MustCompile(`(?m)^ACL SETUSER locks .*`).FindString(string(text))
		for _, rule := range strings.Fields(line)[3:] {
			if err := e.rdb.Do(ctx, "acl", "setuser", "locks", rule).Err(); !slices.Contains([]string{"+spublish", "+ssubscribe", "+sunsubscribe"}, rule) {
				require.NoError(t, err, rule)
			}
		}
	}
	grant("../../docs/deployment.md")
	require.NoError(t, e.rdb.Do(ctx, "acl", "setuser", "locks", "~order", "~{order}:*").Err())
	rw := e.clientWith(redis.UniversalOptions{Addrs: e.addrs, Username: "locks", Password: "PASSWORD"},
		leasehold.WithRedisson(), leasehold.WithPrefix("")).RWMutex("order")
	_, _, err := rw.TryRLock(ctx, 0, time.Minute)
	require.ErrorIs(t, err, leasehold.ErrUnavailable)
	require.Zero(t, e.rdb.Exists(ctx, "order").Val())

	grant("../../docs/from-redisson.md")
	for _, take := range []redissonTake{rw.TryRLock, rw.TryLock} {
		_, hold, err := take(ctx, 0, time.Minute)
		require.NoError(t, err)
		require.NoError(t, hold.Extend(ctx, time.Hour))
		_, _, err = rw.TryLock(ctx, 0, time.Minute)
		require.ErrorIs(t, err, leasehold.ErrBusy)
		require.NoError(t, hold.Unlock())
	}
}
