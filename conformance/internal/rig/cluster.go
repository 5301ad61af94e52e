package rig

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

// Sharded is a cluster of three primaries with a replica each.
type Sharded struct {
	*testredis.Cluster
	tb testing.TB
}

// NewSharded starts a Sharded.
func NewSharded(tb testing.TB) *Sharded {
	tb.Helper()
	return &Sharded{testredis.NewCluster(tb, 3, true, noFailover...), tb}
}

var noFailover = []string{"--cluster-replica-no-failover", "yes"}

// AddSpare implements Replicated.
func (c *Sharded) AddSpare() { require.NoError(c.tb, c.AddSpares(noFailover...)) }

// group returns the servers of shard i, whatever their roles are now.
func (c *Sharded) group(i int) []*testredis.Server {
	if len(c.Spares) > 0 {
		return []*testredis.Server{c.Primaries[i], c.Replicas[i], c.Spares[i]}
	}
	return []*testredis.Server{c.Primaries[i], c.Replicas[i]}
}

// Access implements Replicated.
func (c *Sharded) Access() Access { return Access{Topology: Cluster, Addrs: c.Addrs()} }

// Servers implements Replicated.
func (c *Sharded) Servers() []*testredis.Server { return c.Nodes() }

// Shard implements Replicated.
func (c *Sharded) Shard(key string) Shard {
	_, primary, err := c.Locate(key)
	require.NoError(c.tb, err)
	for i := range c.Replicas {
		if slices.Contains(c.group(i), primary) {
			return shardOf(primary, c.group(i)...)
		}
	}
	return Shard{Primary: primary}
}

// Shards returns every shard.
func (c *Sharded) Shards() []Shard {
	shards := make([]Shard, len(c.Replicas))
	for i := range shards {
		group := c.group(i)
		// The first primary leads, unless one of its replicas has taken over.
		shards[i] = shardOf(group[1+slices.IndexFunc(group[1:], IsPrimary)], group...)
	}
	return shards
}

// Stall implements Replicated. A cluster's replica takes no relay, so it is
// paused instead: it applies nothing, and drops its backlog when promoted.
func (c *Sharded) Stall(s Shard) func() {
	for _, replica := range s.Replicas() {
		Do(c.tb, replica, "client", "pause", 2*Patience.Milliseconds(), "write")
	}
	return func() {
		for _, replica := range s.Replicas() {
			Do(c.tb, replica, "client", "unpause")
		}
	}
}

// Promote implements Replicated, with CLUSTER FAILOVER TAKEOVER.
func (c *Sharded) Promote(s Shard) {
	Do(c.tb, s.Replica, "cluster", "failover", "takeover")
	require.NoError(c.tb, c.AwaitPrimary(s.Replica))
}

// AwaitPromotion implements Replicated.
func (c *Sharded) AwaitPromotion(s Shard) {
	Do(c.tb, s.Replica, "config", "set", "cluster-replica-no-failover", "no")
	require.NoError(c.tb, c.AwaitPrimary(s.Replica))
	Do(c.tb, s.Replica, "config", "set", "cluster-replica-no-failover", "yes")
}

// Settle implements Replicated.
func (c *Sharded) Settle() {
	Await(c.tb, "the cluster to settle", func() (err error) {
		var views []string
		for _, node := range c.Nodes() {
			view, viewErr := view(node)
			views, err = append(views, view), errors.Join(err, viewErr)
		}
		for _, s := range c.Shards() {
			err = errors.Join(err, s.follows())
		}
		views = slices.Compact(views)
		return errors.Join(err, Want(len(views) == 1 && !strings.Contains(views[0], "fail"), views))
	})
	for _, s := range c.Shards() {
		s.awaitReplicas(c.tb)
	}
}

// view returns what a node takes to be everyone's address, role, health and
// slots, in a form that is the same on nodes that agree.
func view(node *testredis.Server) (string, error) {
	ctx := context.Background()
	if state := Admin(node).ClusterInfo(ctx).Val(); !strings.Contains(state, "cluster_state:ok") {
		return "", fmt.Errorf("%s does not serve", node.Addr())
	}
	text, err := Admin(node).ClusterNodes(ctx).Result()
	var lines []string
	for line := range strings.Lines(strings.NewReplacer("myself,", "", ",nofailover", "").Replace(text)) {
		fields := strings.Fields(line)
		addr, _, _ := strings.Cut(fields[1], "@")
		lines = append(lines, fmt.Sprintln(addr, fields[2:4], fields[7:]))
	}
	slices.Sort(lines)
	return strings.Join(lines, "") + epoch(node), err
}

// epoch is the highest that a node has heard of. One that is behind when it takes
// a slot picks a number that is in use, and may lose the slot again.
func epoch(node *testredis.Server) string {
	_, rest, _ := strings.Cut(Admin(node).ClusterInfo(context.Background()).Val(), "cluster_current_epoch:")
	number, _, _ := strings.Cut(rest, "\r")
	return number
}

// AwaitOwner returns once every node knows that slot is owner's, and its new epoch.
func (c *Sharded) AwaitOwner(slot int, owner *testredis.Server) {
	Await(c.tb, "a slot's move to be known", func() (err error) {
		for _, node := range c.Nodes() {
			ranges := Admin(node).ClusterSlots(context.Background()).Val() //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
			err = errors.Join(err, Want(slices.ContainsFunc(ranges, func(r redis.ClusterSlot) bool {
				return r.Start <= slot && slot <= r.End && r.Nodes[0].Addr == owner.Addr()
			}), ranges), Want(epoch(node) == epoch(owner), "an old epoch"))
		}
		return err
	})
}
