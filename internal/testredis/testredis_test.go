package testredis_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

func TestNoBinary(t *testing.T) {
	t.Setenv("LEASEHOLD_REDIS_SERVER", t.TempDir()+"/absent")
	_, err := testredis.Start()
	assert.ErrorIs(t, err, testredis.ErrNoBinary)
}

func TestServer(t *testing.T) {
	t.Parallel()
	s, ctx := testredis.New(t, "--maxmemory", "64mb"), t.Context()
	rdb := s.Client()
	require.NoError(t, rdb.Set(ctx, "k", "v", 0).Err())
	require.NoError(t, s.Restart())
	require.ErrorIs(t, rdb.Get(ctx, "k").Err(), redis.Nil)
	assert.Equal(t, "67108864", rdb.ConfigGet(ctx, "maxmemory").Val()["maxmemory"])

	_, err := testredis.Start("--no-such-setting", "1")
	require.ErrorContains(t, err, "no-such-setting")

	if err := s.Freeze(); !errors.Is(err, errors.ErrUnsupported) {
		require.NoError(t, err)
		hasty := redis.NewClient(&redis.Options{Addr: s.Addr(), ContextTimeoutEnabled: true})
		defer func() { _ = hasty.Close() }()
		brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		defer cancel()
		require.Error(t, hasty.Ping(brief).Err())
		require.NoError(t, s.Thaw())
		require.NoError(t, rdb.Ping(ctx).Err())
	}

	s.Kill()
	assert.Error(t, rdb.Ping(ctx).Err())
}

func TestStalledReplicaMissesAWrite(t *testing.T) {
	t.Parallel()
	p, ctx := testredis.NewPair(t), t.Context()
	link, err := p.Relay()
	require.NoError(t, err)
	primary, replica := p.Primary.Client(), p.Replica.Client()
	require.NoError(t, primary.Set(ctx, "before", 1, 0).Err())
	require.NoError(t, p.Primary.AwaitReplica())

	link.Silence(faultlink.Both)
	require.NoError(t, primary.Set(ctx, "after", 1, 0).Err())
	assert.Zero(t, primary.Wait(ctx, 1, 50*time.Millisecond).Val())
	require.NoError(t, p.Promote())
	assert.Equal(t, []string{"before"}, replica.Keys(ctx, "*").Val())
	assert.NoError(t, replica.Del(ctx, "before").Err())
}

func TestSentinelsReplaceAKilledPrimary(t *testing.T) {
	t.Parallel()
	s, ctx := testredis.NewSentinel(t), t.Context()
	require.NoError(t, s.Client().Set(ctx, "k", "v", 0).Err())
	require.NoError(t, s.Primary.AwaitReplica())
	s.Primary.Kill()
	require.NoError(t, s.AwaitPrimary(s.Replica))
	assert.Equal(t, "v", s.Replica.Client().GetDel(ctx, "k").Val())
}

func TestForcedSentinelFailover(t *testing.T) {
	t.Parallel()
	s := testredis.NewSentinel(t)
	primary, err := s.Failover()
	require.NoError(t, err)
	assert.Same(t, s.Replica, primary)
	assert.NoError(t, primary.Client().Set(t.Context(), "k", "v", 0).Err())
}

func TestClusterMovesASlotAndFailsOver(t *testing.T) {
	t.Parallel()
	c, ctx := testredis.NewCluster(t, 3, true), t.Context()
	require.NoError(t, c.Client().MSet(ctx, "{a}1", "one", "{a}2", "two").Err())

	m, err := c.BeginMigration("a", nil)
	require.NoError(t, err)
	require.NoError(t, m.Move("{a}1"))
	from := m.From.Client()
	require.ErrorContains(t, from.Get(ctx, "{a}1").Err(), "ASK")
	assert.Equal(t, "two", from.Get(ctx, "{a}2").Val())
	require.NoError(t, m.Finish())
	require.ErrorContains(t, from.Get(ctx, "{a}2").Err(), "MOVED")

	require.Same(t, c.Primaries[0], m.To)
	require.NoError(t, c.Failover(c.Replicas[0]))
	assert.Equal(t, "two", c.Replicas[0].Client().GetDel(ctx, "{a}2").Val())
}
