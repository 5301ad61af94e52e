package contract

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

var awkwardNames = []string{
	"a", "A", "a ", "a{b", "a{}b", "a}b", "}a", "{a}b", "{a}", "{}", "a%7Bb", "a:queue", "a}:queue", "a}:shares", "a:latch",
	"%s%d", "*", "two words\r\n", "\x00\xff", "注文", `"); return 1 --`, strings.Repeat("{", 4095),
}

func TestAnyBytesMakeANameOfItsOwn(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		c, other := s.client(), s.client()
		var (
			holds   []*leasehold.Hold
			waiters []*attempt
		)
		for _, name := range awkwardNames {
			_, h := s.named(c, name).hold(longLease)
			holds, waiters = append(holds, h), append(waiters, s.exclusive().named(other, name).queue())
		}
		for i, h := range holds {
			inTurn(t, h, waiters[i])
		}
		s.drains()
	})
}

func TestOneLocksKeysShareASlot(t *testing.T) {
	contract(t, oneNameKinds, []topology{onCluster}, func(t *testing.T, s scene) {
		for _, name := range awkwardNames {
			s := scene{newEnv(t, onCluster), s.kind}
			c := s.client()
			_, h := s.named(c, name).hold(longLease)
			waiter := s.exclusive().named(c, name).queue()
			keys, slots := s.storedKeys(), map[int64]bool{}
			for _, key := range keys {
				slot, err := s.rdb.ClusterKeySlot(t.Context(), key).Result()
				require.NoError(t, err)
				slots[slot] = true
			}
			assert.Greater(t, len(keys), 2)
			assert.Len(t, slots, 1, "%q", keys)
			inTurn(t, h, waiter)
		}
	})
}

func TestANameStaysTextInAnError(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis}, func(t *testing.T, s scene) {
		err := s.named(s.client(), "a\n\x1b[2J%s").fails(t.Context(), 0, -1, leasehold.ErrInvalid)
		assert.ErrorContains(t, err, `a\n\x1b[2J%s`)
	})
}

// foreignValues write something that is not a lock, once the key is put after the command.
var foreignValues = [][]any{
	{"set", "cached"}, {"rpush", "job"}, {"hset", "colour", "red"}, {"hset", "visits", "1"}, {"hset", "mode", "read"},
}

// overwrite puts value at the lock's last key, and returns a check that it is still there.
func (l subject) overwrite(value []any, ttl time.Duration) (intact func()) {
	t, key := l.e.t, l.keys[len(l.keys)-1]
	read := map[any][]any{"set": {"get", key}, "rpush": {"lrange", key, 0, -1}, "hset": {"hgetall", key}}[value[0]]
	for _, rdb := range l.e.rdbs {
		tx := rdb.TxPipeline()
		tx.Del(t.Context(), key)
		tx.Do(t.Context(), append([]any{value[0], key}, value[1:]...)...)
		if ttl > 0 {
			tx.PExpire(t.Context(), key, ttl)
		}
		_, err := tx.Exec(t.Context())
		require.NoError(t, err)
	}
	want, err := l.e.rdb.Do(t.Context(), read...).Result()
	require.NoError(t, err)
	return func() {
		t.Helper()
		for _, rdb := range l.e.rdbs {
			assert.Equal(t, want, rdb.Do(t.Context(), read...).Val())
			assert.InDelta(t, ttl, rdb.PTTL(t.Context(), key).Val(), float64(patience))
			assert.Equal(t, ttl == 0, rdb.PTTL(t.Context(), key).Val() == -1)
		}
	}
}

func TestAKeyThatIsNotALockIsLeftAlone(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		for _, value := range foreignValues {
			for _, ttl := range []time.Duration{0, time.Hour} {
				intact := a.overwrite(value, ttl)
				assert.ErrorContains(t, a.fails(t.Context(), patience, longLease, leasehold.ErrInvalid), "not a lock")
				if l, ok := a.locker.(overseer); ok {
					_, err := l.IsLocked(t.Context())
					requireOnly(t, err, leasehold.ErrInvalid)
					_, err = l.ForceUnlock(t.Context())
					requireOnly(t, err, leasehold.ErrInvalid)
				}
				intact()
			}
		}
		eventually(t, "only that key is left", func() bool { return len(s.storedKeys()) == len(s.rdbs) })
	})
}

func TestAKeyOverwrittenDuringAHoldIsLeftAlone(t *testing.T) {
	contract(t, allKinds, linkable, func(t *testing.T, s scene) {
		c, other := s.client(withShortLease), s.client()
		for i, value := range foreignValues[:3] {
			name := numbered(3)[i]
			a := s.named(c, name)
			ctx, h := a.hold(leasehold.AutoRenew)
			waiter := s.exclusive().named(other, name).queue()
			intact := a.overwrite(value, 0)

			requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
			requireOnly(t, a.Unlock(h), leasehold.ErrLost)
			waiter.failed(leasehold.ErrInvalid)
			intact()
		}
	})
}
