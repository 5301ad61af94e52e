package embedded_test

import (
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/embedded"
)

func start(t *testing.T) (*embedded.Server, *redis.Client) {
	t.Helper()
	s, err := embedded.Start()
	require.NoError(t, err)
	t.Cleanup(s.Close)
	rdb := redis.NewClient(&redis.Options{Addr: s.Addr()})
	t.Cleanup(func() { _ = rdb.Close() })
	return s, rdb
}

func TestKeysExpireNeitherEarlyNorLate(t *testing.T) {
	_, rdb := start(t)
	const ttl = 20 * time.Millisecond
	var wg sync.WaitGroup
	for _, key := range []string{"a", "b", "c"} {
		wg.Go(func() {
			for range 10 {
				sent := time.Now()
				assert.NoError(t, rdb.Eval(t.Context(), `return redis.call('set', KEYS[1], 1, 'px', ARGV[1])`, []string{key}, ttl.Milliseconds()).Err())
				set := time.Now()
				for asked := set; rdb.Exists(t.Context(), key).Val() == 1; asked = time.Now() {
					if !assert.Less(t, asked.Sub(set), ttl, "the key outlived its TTL") {
						return
					}
				}
				assert.GreaterOrEqual(t, time.Since(sent), ttl, "the key expired early")
			}
		})
	}
	wg.Wait()
}

func TestNoKeyExpiresDuringAScript(t *testing.T) {
	_, rdb := start(t)
	exists, err := rdb.Eval(t.Context(), `
		redis.call('set', KEYS[1], 1, 'px', 1)
		for i = 1, 5000 do redis.call('exists', KEYS[1]) end
		return redis.call('exists', KEYS[1])`, []string{"k"}).Bool()
	require.NoError(t, err)
	assert.True(t, exists)
}

func TestTimeIsTheRealClock(t *testing.T) {
	_, rdb := start(t)
	before := time.Now().Truncate(time.Microsecond)
	now, err := rdb.Time(t.Context()).Result()
	require.NoError(t, err)
	assert.WithinRange(t, now, before, time.Now())
}

func TestDirectReadsSeeExpiry(t *testing.T) {
	s, rdb := start(t)
	mini := s.Miniredis()
	require.NoError(t, rdb.Set(t.Context(), "k", 1, 20*time.Millisecond).Err())
	assert.Eventually(t, func() bool { return !mini.Exists("k") }, 5*time.Second, time.Millisecond)
}

func TestConnect(t *testing.T) {
	t.Setenv("REDIS_URL", "")
	parent, url, stop, err := embedded.Connect()
	require.NoError(t, err)
	defer stop()
	require.NoError(t, parent.Set(t.Context(), "k", "v", 0).Err())

	t.Setenv("REDIS_URL", url)
	child, _, stopChild, err := embedded.Connect()
	require.NoError(t, err)
	defer stopChild()
	assert.Equal(t, "v", child.Get(t.Context(), "k").Val())

	t.Setenv("REDIS_URL", "redis://user:hunter2/x@127.0.0.1:1")
	_, _, _, err = embedded.Connect()
	require.ErrorContains(t, err, "REDIS_URL")
	assert.NotContains(t, err.Error(), "hunter2")
}
