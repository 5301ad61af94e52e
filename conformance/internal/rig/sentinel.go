package rig

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

// Watched is a primary and a replica under three sentinels.
type Watched struct {
	*testredis.Sentinel
	tb testing.TB
	// cutOff is the sentinel that Isolate has left with the primary, or nil.
	cutOff *testredis.Server
}

// NewWatched starts a Watched.
func NewWatched(tb testing.TB) *Watched {
	tb.Helper()
	w := &Watched{Sentinel: testredis.NewSentinel(tb), tb: tb}
	w.tune(time.Hour, time.Hour)
	return w
}

// AddSpare implements Replicated.
func (w *Watched) AddSpare() {
	require.NoError(w.tb, w.Sentinel.AddSpare())
	w.Settle()
}

// Access implements Replicated.
func (w *Watched) Access() Access { return Access{Topology: Sentinel, Addrs: w.Addrs()} }

// Servers implements Replicated.
func (w *Watched) Servers() []*testredis.Server {
	return append(Shard{w.Primary, w.Replica, w.Spare}.Servers(), w.Sentinels...)
}

// Shard implements Replicated.
func (w *Watched) Shard(string) Shard {
	var primary *testredis.Server
	Await(w.tb, "a primary", func() (err error) {
		primary, _, err = w.Current()
		return err
	})
	return shardOf(primary, w.Primary, w.Replica, w.Spare)
}

// Stall implements Replicated.
func (w *Watched) Stall(s Shard) func() { return relayAndSilence(w.tb, s) }

// Promote implements Replicated, with SENTINEL FAILOVER.
func (w *Watched) Promote(s Shard) {
	w.Depose(s)
	w.AwaitSuccessor(s)
}

// Depose starts a failover, and returns as soon as a replica is a primary.
// The sentinels name the old one for about a second more.
func (w *Watched) Depose(s Shard) {
	Await(w.tb, "a failover to start", func() error {
		return Admin(w.Sentinels[0]).Do(context.Background(), "sentinel", "failover", testredis.MasterName).Err()
	})
	Await(w.tb, "a replica to be a primary", func() error {
		return Want(slices.ContainsFunc(s.Replicas(), IsPrimary), "none")
	})
}

// AwaitPromotion implements Replicated.
func (w *Watched) AwaitPromotion(s Shard) {
	w.tune(testredis.SentinelDownAfter, testredis.SentinelFailoverTimeout)
	w.AwaitSuccessor(s)
	w.tune(time.Hour, time.Hour)
}

// AwaitSuccessor returns once every sentinel names the same successor to the
// primary of s. One that lagged would send clients to the old primary after that
// has restarted empty.
func (w *Watched) AwaitSuccessor(s Shard) {
	Await(w.tb, "the sentinels to name a successor to "+s.Primary.Addr(), func() error {
		primary := w.Shard("").Primary
		return errors.Join(Want(primary != s.Primary, "the old primary"), w.agree(primary))
	})
}

func (w *Watched) tune(downAfter, failoverTimeout time.Duration) {
	for _, s := range w.Sentinels {
		Do(w.tb, s, "sentinel", "set", testredis.MasterName,
			"down-after-milliseconds", downAfter.Milliseconds(), "failover-timeout", failoverTimeout.Milliseconds())
	}
}

// Settle implements Replicated. It demotes an old primary itself, which the
// sentinels would take ten seconds to do. It also waits until each has seen the
// demotion: one that has not would undo the next promotion.
func (w *Watched) Settle() {
	w.lookEvery(200 * time.Millisecond)
	defer w.lookEvery(10 * time.Second)
	var s Shard
	Await(w.tb, "the sentinels to settle", func() error {
		s = w.Shard("")
		if err := w.agree(s.Primary); err != nil {
			return err
		}
		if err := s.attach(); err != nil {
			return err
		}
		return w.each(func(sentinel *redis.SentinelClient) error {
			replicas, err := sentinel.Replicas(context.Background(), testredis.MasterName).Result()
			unfit := slices.ContainsFunc(replicas, func(replica map[string]string) bool {
				return replica["flags"] != "slave" || replica["role-reported"] != "slave"
			})
			return errors.Join(err, Want(len(replicas) == len(s.Replicas()) && !unfit, replicas))
		})
	})
	s.awaitReplicas(w.tb)
}

// lookEvery sets how often the sentinels ask for INFO. Those of Redis 6.2
// refuse, and keep to their ten seconds.
func (w *Watched) lookEvery(period time.Duration) {
	for _, s := range w.Sentinels {
		_ = Admin(s).Do(context.Background(), "sentinel", "debug", "info-period", period.Milliseconds()).Err()
	}
}

// agree checks that every sentinel calls primary that, with no failover under way.
func (w *Watched) agree(primary *testredis.Server) error {
	return w.each(func(sentinel *redis.SentinelClient) error {
		view, err := sentinel.Master(context.Background(), testredis.MasterName).Result()
		return errors.Join(err, Want(view["port"] == port(primary.Addr()) && view["flags"] == "master", view["port"]+" as "+view["flags"]))
	})
}

// each checks every sentinel that is not cut off.
func (w *Watched) each(check func(*redis.SentinelClient) error) (err error) {
	for _, s := range w.Sentinels {
		if s == w.cutOff {
			continue
		}
		sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addr()})
		err = errors.Join(err, check(sentinel), sentinel.Close())
	}
	return err
}
