package rig

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A Pair is a primary and a replica for plain clients. The test is its operator.
type Pair struct {
	tb    testing.TB
	roles Shard
}

// NewPair starts a Pair.
func NewPair(tb testing.TB) *Pair {
	tb.Helper()
	p := testredis.NewPair(tb)
	return &Pair{tb, Shard{p.Primary, p.Replica}}
}

// Access implements Replicated.
func (p *Pair) Access() Access { return Direct(p.roles.Primary) }

// Servers implements Replicated.
func (p *Pair) Servers() []*testredis.Server {
	return []*testredis.Server{p.roles.Primary, p.roles.Replica}
}

// Shard implements Replicated.
func (p *Pair) Shard(string) Shard { return p.roles }

// Stall implements Replicated.
func (p *Pair) Stall(s Shard) func() { return relayAndSilence(p.tb, s) }

// Promote implements Replicated.
func (p *Pair) Promote(s Shard) {
	Do(p.tb, s.Replica, "replicaof", "no", "one")
	p.roles = Shard{s.Replica, s.Primary}
}

// AwaitPromotion implements Replicated.
func (p *Pair) AwaitPromotion(s Shard) { p.Promote(s) }

// Settle implements Replicated.
func (p *Pair) Settle() {
	Await(p.tb, "the replica to follow", p.roles.attach)
	require.NoError(p.tb, p.roles.Primary.AwaitReplica())
}

func relayAndSilence(tb testing.TB, s Shard) (resume func()) {
	link := faultlink.New(tb, s.Primary.Addr())
	Do(tb, s.Replica, "replicaof", "127.0.0.1", port(link.Addr()))
	require.NoError(tb, s.Primary.AwaitReplica())
	link.Silence(faultlink.Both)
	return link.Resume
}

// attach points the replica at the primary, and reports whether it follows yet.
func (s Shard) attach() error {
	if to := port(s.Primary.Addr()); Info(s.Replica, "replication", "master_port") != to {
		ctx, admin := context.Background(), Admin(s.Replica)
		if err := errors.Join(admin.Do(ctx, "replicaof", "127.0.0.1", to).Err(), admin.ConfigRewrite(ctx).Err()); err != nil {
			return err
		}
	}
	return s.follows()
}

// Watched is a primary and a replica under three sentinels.
type Watched struct {
	*testredis.Sentinel
	tb testing.TB
}

// NewWatched starts a Watched.
func NewWatched(tb testing.TB) *Watched {
	tb.Helper()
	w := &Watched{testredis.NewSentinel(tb), tb}
	w.tune(time.Hour, time.Hour)
	return w
}

// Access implements Replicated.
func (w *Watched) Access() Access { return Access{Topology: Sentinel, Addrs: w.Addrs()} }

// Servers implements Replicated.
func (w *Watched) Servers() []*testredis.Server {
	return append([]*testredis.Server{w.Primary, w.Replica}, w.Sentinels...)
}

// Shard implements Replicated.
func (w *Watched) Shard(string) (s Shard) {
	Await(w.tb, "a primary", func() (err error) {
		s.Primary, s.Replica, err = w.Current()
		return err
	})
	return s
}

// Stall implements Replicated.
func (w *Watched) Stall(s Shard) func() { return relayAndSilence(w.tb, s) }

// Promote implements Replicated, with SENTINEL FAILOVER.
func (w *Watched) Promote(s Shard) {
	w.Depose(s)
	w.AwaitAgreement(s.Replica)
}

// Depose starts a failover, and returns as soon as the replica is a primary.
// The sentinels name the old one for about a second more.
func (w *Watched) Depose(s Shard) {
	Await(w.tb, "a failover to start", func() error {
		return Admin(w.Sentinels[0]).Do(context.Background(), "sentinel", "failover", testredis.MasterName).Err()
	})
	Await(w.tb, "the replica to be a primary", func() error {
		role := Info(s.Replica, "replication", "role")
		return Want(role == "master", role)
	})
}

// AwaitPromotion implements Replicated.
func (w *Watched) AwaitPromotion(s Shard) {
	w.tune(testredis.SentinelDownAfter, testredis.SentinelFailoverTimeout)
	w.AwaitAgreement(s.Replica)
	w.tune(time.Hour, time.Hour)
}

// AwaitAgreement returns once every sentinel names primary. One that lagged
// would send clients to the old primary after that has restarted empty.
func (w *Watched) AwaitAgreement(primary *testredis.Server) {
	Await(w.tb, "the sentinels to name "+primary.Addr(), func() error { return w.agree(primary) })
}

func (w *Watched) tune(downAfter, failoverTimeout time.Duration) {
	for _, s := range w.Sentinels {
		Do(w.tb, s, "sentinel", "set", testredis.MasterName,
			"down-after-milliseconds", downAfter.Milliseconds(), "failover-timeout", failoverTimeout.Milliseconds())
	}
}

// Isolate has the sentinels take the primary for dead while its clients still
// reach it: it refuses their PING.
func (w *Watched) Isolate(s Shard) (rejoin func()) {
	Do(w.tb, s.Primary, "acl", "setuser", "default", "-ping")
	return func() { Do(w.tb, s.Primary, "acl", "setuser", "default", "+@all") }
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
			return errors.Join(err, Want(len(replicas) == 1 && replicas[0]["flags"] == "slave" && replicas[0]["role-reported"] == "slave", replicas))
		})
	})
	require.NoError(w.tb, s.Primary.AwaitReplica())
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

func (w *Watched) each(check func(*redis.SentinelClient) error) (err error) {
	for _, s := range w.Sentinels {
		sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addr()})
		err = errors.Join(err, check(sentinel), sentinel.Close())
	}
	return err
}
