package contract

import (
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestNewRefusesBadOptionsAndClients(t *testing.T) {
	onEach(t, []topology{onMiniredis}, func(t *testing.T, e *env) {
		refused := func(says string) func(*leasehold.Client, error) {
			return func(c *leasehold.Client, err error) {
				t.Helper()
				requireOnly(t, err, leasehold.ErrInvalid)
				assert.ErrorContains(t, err, says)
				assert.Nil(t, c)
			}
		}
		for says, opt := range map[string]leasehold.Option{
			"WithLease is 30ns":  leasehold.WithLease(30),
			"WithLease is 0s":    leasehold.WithLease(0),
			"WithTimeout is -1s": leasehold.WithTimeout(-time.Second),
			"WithReplicas(-1)":   leasehold.WithReplicas(-1),
			"empty {}":           leasehold.WithPrefix("a{}:"),
			"Option is nil":      nil,
		} {
			refused(says)(leasehold.New(e.rdb, opt))
		}

		ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"only": e.addrs[0]}})
		defer ring.Close()
		refused("Ring")(leasehold.New(ring))
		refused("nil")(leasehold.New(nil))
		refused("nil")(leasehold.New((*redis.Client)(nil)))
		refused("3 or more")(leasehold.NewQuorum(e.rdbs))
		refused("same server twice")(leasehold.NewQuorum([]redis.UniversalClient{e.rdb, e.connect()[0], e.rdb}))
	})
}

func TestNothingConnectsBeforeTheFirstCall(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis}, func(t *testing.T, s scene) {
		c, link := s.linked()
		s.lock(c)
		require.NoError(t, c.Close())
		assert.Zero(t, link.Stats())
	})
}

func TestBadInputIsInvalidSaysWhyAndSendsNothing(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis}, func(t *testing.T, s scene) {
		c, link := s.linked()
		refuses := func(l subject, lease time.Duration, says string) {
			t.Helper()
			assert.ErrorContains(t, l.fails(t.Context(), patience, lease, leasehold.ErrInvalid), says)
		}
		refuses(s.named(c, ""), longLease, "name is empty")
		refuses(s.named(c, strings.Repeat("x", 4097)), longLease, "shorten it to 4096")
		refuses(s.lock(c), 10, "10*time.Second")
		refuses(s.lock(c), 10*time.Millisecond-1, "at least 10ms")
		refuses(s.lock(c), -time.Second, "-1s")
		refuses(s.lock(c, leasehold.MinHold(-time.Second)), longLease, "MinHold")
		refuses(s.lock(c, leasehold.MaxHold(5)), longLease, "MaxHold")
		refuses(s.lock(c, leasehold.Label(strings.Repeat("x", 1025))), longLease, "label")
		refuses(s.lock(c, nil), longLease, "LockOption is nil")
		if l, ok := s.named(c, "").locker.(overseer); ok {
			_, err := l.IsLocked(t.Context())
			requireOnly(t, err, leasehold.ErrInvalid)
			_, err = l.ForceUnlock(t.Context())
			requireOnly(t, err, leasehold.ErrInvalid)
		}
		assert.Zero(t, link.Stats())
	})
}

func TestTheLongestDurationsDoNotOverflow(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		const year = 365 * 24 * time.Hour
		c := s.client(leasehold.WithLease(leasehold.Forever), leasehold.WithTimeout(leasehold.Forever))
		a := s.lock(c, leasehold.MaxHold(leasehold.Forever))
		for _, lease := range []time.Duration{leasehold.AutoRenew, leasehold.Forever - 1} {
			_, h := a.hold(lease)
			require.NoError(t, h.Extend(t.Context(), leasehold.Forever))
			assert.Greater(t, a.ttl(), year)
			assert.Greater(t, time.Until(h.Until()), year)
			inTurn(t, h, s.rival().queue())
		}
	})
}

func TestOnlyClientsWithOnePrefixExcludeEachOther(t *testing.T) {
	contract(t, allKinds, oneServer, func(_ *testing.T, s scene) {
		s.lock(s.client()).hold(longLease)
		s.rival(leasehold.WithPrefix(s.prefix + "other:")).isFree()
	})
}

func TestAKindThatATopologyCannotOfferIsInvalid(t *testing.T) {
	onEach(t, []topology{onRedisson, onQuorum}, func(t *testing.T, e *env) {
		c := e.client()
		for _, k := range allKinds {
			if !k.offeredOn(e.topology) {
				_ = scene{e, k}.lock(c).fails(t.Context(), patience, longLease, leasehold.ErrInvalid)
			}
		}
		_, err := c.Latch(lockName).TrySet(t.Context(), 1, time.Minute)
		requireOnly(t, err, leasehold.ErrInvalid)
		assert.Empty(t, e.storedKeys())
	})
}
