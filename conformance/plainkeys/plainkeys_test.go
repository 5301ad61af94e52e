// Package plainkeys_test runs WithPlainKeys beside the real libraries whose keys it shares.
package plainkeys_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	syncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

const name = "job"

var errRefused = errors.New("refused")

// A side takes the lock and returns what releases it, or errRefused.
type side func(context.Context) (unlock func() error, err error)

func ours(t *testing.T, wait time.Duration, rdbs ...redis.UniversalClient) side {
	var c *leasehold.Client
	var err error
	if plain := leasehold.WithPlainKeys(nil); len(rdbs) == 1 {
		c, err = leasehold.New(rdbs[0], plain, leasehold.WithReplicas(0))
	} else {
		c, err = leasehold.NewQuorum(rdbs, plain)
	}
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	mu := c.Mutex(name)
	return func(ctx context.Context) (func() error, error) {
		_, hold, err := mu.TryLock(ctx, wait, leasehold.AutoRenew)
		if errors.Is(err, leasehold.ErrBusy) {
			err = errRefused
		}
		return func() error { return mu.Unlock(hold) }, err
	}
}

func viaRedsync(rdbs ...redis.UniversalClient) side {
	var pools []syncredis.Pool
	for _, rdb := range rdbs {
		pools = append(pools, goredis.NewPool(rdb))
	}
	return func(ctx context.Context) (func() error, error) {
		mu := redsync.New(pools...).NewMutex(name, redsync.WithExpiry(time.Minute))
		err := mu.TryLockContext(ctx)
		if _, taken := errors.AsType[*redsync.ErrTaken](err); taken {
			err = errRefused
		}
		return func() error {
			if ok, err := mu.UnlockContext(ctx); !ok {
				return errors.Join(errors.New("not released"), err)
			}
			return nil
		}, err
	}
}

func viaRedislock(rdb redis.UniversalClient) side {
	return func(ctx context.Context) (func() error, error) {
		lock, err := redislock.Obtain(ctx, rdb, name, time.Minute, nil)
		if errors.Is(err, redislock.ErrNotObtained) {
			err = errRefused
		}
		return func() error { return lock.Release(ctx) }, err
	}
}

// exclude checks that each side keeps the other out, and lets it in after a release.
func exclude(t *testing.T, waiting, trying, theirs side) {
	unlock, err := theirs(t.Context())
	require.NoError(t, err)
	_, err = trying(t.Context())
	require.ErrorIs(t, err, errRefused)
	require.NoError(t, unlock())
	unlock, err = waiting(t.Context())
	require.NoError(t, err)
	_, err = theirs(t.Context())
	require.ErrorIs(t, err, errRefused)
	require.NoError(t, unlock())
}

// contend keeps all sides busy until each has had its turns.
func contend(t *testing.T, sides ...side) {
	const turns = 5
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	var inside, served atomic.Int32
	var wg sync.WaitGroup
	for _, lock := range sides {
		wg.Go(func() {
			for had := 0; int(served.Load()) < len(sides) && ctx.Err() == nil; {
				unlock, err := lock(ctx)
				if err != nil {
					time.Sleep(3 * time.Millisecond)
					continue
				}
				assert.EqualValues(t, 1, inside.Add(1), "two holders")
				time.Sleep(10 * time.Millisecond)
				inside.Add(-1)
				assert.NoError(t, unlock())
				if had++; had == turns {
					served.Add(1)
				}
				time.Sleep(3 * time.Millisecond)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, len(sides), served.Load(), "sides that had their turns")
}

func share(t *testing.T, theirs side, rdbs ...redis.UniversalClient) {
	waiting := ours(t, 15*time.Second, rdbs...)
	exclude(t, waiting, ours(t, 0, rdbs...), theirs)
	contend(t, waiting, waiting, theirs)
}

func TestRedsync(t *testing.T) {
	rdb := testredis.New(t).Client()
	share(t, viaRedsync(rdb), rdb)
}

func TestRedlock(t *testing.T) {
	t.Parallel()
	rdbs := []redis.UniversalClient{testredis.New(t).Client(), testredis.New(t).Client(), testredis.New(t).Client()}
	theirs, waiting := viaRedsync(rdbs...), ours(t, 15*time.Second, rdbs...)
	contend(t, waiting, waiting, theirs)
}

func TestRedislock(t *testing.T) {
	t.Parallel()
	for topology, start := range map[string]func(*testing.T) redis.UniversalClient{
		"one server": func(t *testing.T) redis.UniversalClient { return testredis.New(t).Client() },
		"cluster":    func(t *testing.T) redis.UniversalClient { return testredis.NewCluster(t, 3, false).Client() },
		"Sentinel":   func(t *testing.T) redis.UniversalClient { return testredis.NewSentinel(t).Client() },
	} {
		t.Run(topology, func(t *testing.T) {
			t.Parallel()
			rdb := start(t)
			share(t, viaRedislock(rdb), rdb)
		})
	}
}

// The script takes the lock, or releases it if it is given a token.
const script = `
import sys, redis
lock = redis.from_url(sys.argv[1]).lock(sys.argv[2], timeout=60)
if len(sys.argv) > 3:
    lock.do_release(sys.argv[3])
else:
    print(lock.acquire(blocking=False, token="python"))
`

func TestRedisPy(t *testing.T) {
	t.Parallel()
	python := func(ctx context.Context, args ...string) (string, error) {
		out, err := exec.CommandContext(ctx, "/usr/bin/python3", append([]string{"-c"}, args...)...).Output()
		return strings.TrimSpace(string(out)), err
	}
	if _, err := python(t.Context(), "import redis"); err != nil {
		require.NotEqual(t, "true", os.Getenv("CI"), "python3-redis is missing: %v", err)
		t.Skip("python3-redis is missing")
	}
	server := testredis.New(t)
	rdb := server.Client()
	exclude(t, ours(t, 15*time.Second, rdb), ours(t, 0, rdb), func(ctx context.Context) (func() error, error) {
		out, err := python(ctx, script, server.URL(), name)
		if out == "False" {
			err = errRefused
		}
		return func() error {
			_, err := python(ctx, script, server.URL(), name, "python")
			return err
		}, err
	})
}
