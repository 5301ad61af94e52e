package contract

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

// denying returns the topology of a server that refuses these commands, also to scripts.
func denying(name, rules string) topology {
	return topology{name: name, start: sharedServers(1, strings.Fields("--user default on nopass ~* &* +@all "+rules)...)}
}

func (tp topology) withRedisson() topology {
	tp.name, tp.redisson = tp.name+"+redisson", true
	return tp
}

var (
	// A script can tell the time there by PEXPIRETIME, unless the server is Redis 6.2.
	onServerless = denying("serverless", "-time -info -wait")
	// This one lacks PEXPIRETIME on any server. Redis 6.2 would refuse a rule that names it.
	onClockless = denying("clockless", "-time -info -wait -@read "+
		"+get +exists +pttl +hget +hmget +hexists +hgetall +hlen +zrange +zrank +zscore +zcard +zrandmember +sismember +scan +keys")

	restricted    = []topology{onServerless, onClockless}
	allRestricted = []topology{onServerless, onClockless, onServerless.withRedisson(), onClockless.withRedisson()}
)

func TestEveryKindWorksWhereCommandsAreDenied(t *testing.T) {
	contract(t, allKindsAndMany, allRestricted, func(t *testing.T, s scene) {
		require.ErrorContains(t, s.rdb.Time(t.Context()).Err(), "NOPERM")
		s.exercise(s.client(withShortLease), s.client())
	})
}

func TestADeadHoldersLockLapsesWhereCommandsAreDenied(t *testing.T) {
	contract(t, allKinds, allRestricted, func(t *testing.T, s scene) {
		_, h := s.lock(s.client()).hold(shortLease)
		until := h.Until()
		assert.True(t, s.rival().enter().ended.After(until))
	})
}

func TestTokensRiseWhereCommandsAreDenied(t *testing.T) {
	contract(t, fencedKinds, restricted, func(t *testing.T, s scene) {
		a, b := s.fenced(), s.fenced()
		first, second := a.token(), b.token()
		assert.Greater(t, second, first)
		// Without its counter, a token follows a clock. That one is good to the millisecond.
		eventually(t, "the clock has passed the token", func() bool { return time.Now().UnixMicro() > second+2000 })
		require.NoError(t, s.rdb.Del(t.Context(), s.storedKeys()...).Err())
		assert.Greater(t, a.token(), second)
	})
}

func TestInspectionAndHandOverWorkWhereCommandsAreDenied(t *testing.T) {
	onEachNamedKind(t, restricted, func(t *testing.T, e *env, k namedKind) {
		c := e.client()
		_, h := resumed(t, c, k.ticket(t, e.client(), longLease))
		holder := inspectedHolder(t, c, "a")
		assert.Less(t, holder.Age.Abs(), patience)
		assert.InDelta(t, longLease, holder.Remaining, float64(patience))
		assert.Contains(t, listedNames(t, c, ""), "a")
		require.NoError(t, h.Unlock())
	})
}

func TestALatchWorksWhereCommandsAreDenied(t *testing.T) {
	onEach(t, restricted, func(t *testing.T, e *env) {
		l := e.latch(e.client())
		l.sets(1, longLease, true)
		opened := e.latch(e.client()).waiting(t.Context())
		l.countDown()
		assert.NoError(t, receive(t, opened))
	})
}

func TestADeniedCommandThatALockNeedsEndsTheCall(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		l := s.lock(s.client())
		l.isFree() // A call waits out an outage only on a server that has been reached.
		for _, command := range []string{"evalsha", "set", "hset", "exists"} {
			s.command("acl", "setuser", "default", "+@all", "-"+command)
			err := l.start(t.Context(), leasehold.Forever, longLease).failed(leasehold.ErrUnavailable).err
			assert.Regexp(t, "NOPERM|can't run this command|no permissions", err.Error())
		}
	})
}

func TestAnEvictionPolicyIsWarnedOfOnce(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		policy, limit string
		warnings      []string
	}{
		{"volatile-lru", "1gb", []string{"maxmemory-policy is volatile-lru"}},
		{"allkeys-lfu", "1gb", []string{"maxmemory-policy is allkeys-lfu"}},
		{"allkeys-lfu", "0", nil},
		{"noeviction", "1gb", nil},
	} {
		e, _ := privateEnv(t)
		e.command("config", "set", "maxmemory-policy", c.policy)
		e.command("config", "set", "maxmemory", c.limit)
		client := e.client(withPatience)
		require.Equal(t, 50, takeAtOnce(t, client, numbered(50)))
		scene{e, asReader}.lock(client).isFree()
		require.NoError(t, client.Close())
		e.warned(c.warnings...)
	}
}
