package testredis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/redis/go-redis/v9"
)

const (
	slots = 16384

	clusterConfig = dataConfig + `cluster-enabled yes
cluster-node-timeout 1500
cluster-replica-validity-factor 0
cluster-require-full-coverage no
cluster-allow-replica-migration no
`
)

// Cluster is a Redis Cluster. The fields name the roles at the start, when the
// slots are split evenly and in order, and Replicas[i] follows Primaries[i].
// It takes three primaries for a replica to be promoted unasked.
type Cluster struct {
	Primaries, Replicas []*Server
	Spares              []*Server // second replicas, in the same order; none until AddSpares
	ids                 map[*Server]string
	owned               closers
}

// StartCluster returns once every node knows the whole cluster and every
// replica acknowledges writes.
func StartCluster(primaries int, withReplicas bool, args ...string) (*Cluster, error) {
	c := &Cluster{ids: map[*Server]string{}}
	if err := c.start(primaries, withReplicas, args); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start(primaries int, withReplicas bool, args []string) error {
	n := primaries
	if withReplicas {
		n *= 2
	}
	nodes, err := c.owned.startMany(n, clusterConfig, args)
	if err != nil {
		return err
	}
	c.Primaries, c.Replicas = nodes[:primaries:primaries], nodes[primaries:]
	if err := c.introduce(); err != nil {
		return err
	}
	for i, replica := range c.Replicas {
		if err := c.replicate(replica, c.Primaries[i]); err != nil {
			return err
		}
	}
	if err := await("the cluster to form", c.formed); err != nil {
		return err
	}
	for i := range c.Replicas {
		if err := c.Primaries[i].AwaitReplica(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) replicate(replica, primary *Server) error {
	return await("a replica to know its primary", func() error { return replica.do("cluster", "replicate", c.ids[primary]) })
}

// introduce deals out the slots, and has every two nodes meet, which is quicker than gossip.
func (c *Cluster) introduce() (err error) {
	nodes := c.Nodes()
	for i, node := range nodes {
		if c.ids[node], err = node.admin.Do(context.Background(), "cluster", "myid").Text(); err != nil {
			return err
		}
		if err := node.do("cluster", "set-config-epoch", i+1); err != nil {
			return err
		}
		if n := len(c.Primaries); i < n {
			if err := node.admin.ClusterAddSlotsRange(context.Background(), i*slots/n, (i+1)*slots/n-1).Err(); err != nil {
				return err
			}
		}
		for _, other := range nodes[:i] {
			if err := node.do("cluster", "meet", host, other.port); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Cluster) formed() (err error) {
	for _, node := range c.Nodes() {
		err = errors.Join(err,
			node.says("cluster_state:ok", 1, "cluster", "info"),
			node.says("cluster_slots_ok:"+strconv.Itoa(slots), 1, "cluster", "info"),
			node.says("slave", len(c.Replicas)+len(c.Spares), "cluster", "nodes"))
	}
	return err
}

// Nodes returns the primaries, then the replicas, then the spares.
func (c *Cluster) Nodes() []*Server { return slices.Concat(c.Primaries, c.Replicas, c.Spares) }

// Addrs returns the addresses of Nodes.
func (c *Cluster) Addrs() []string { return addrs(c.Nodes()) }

// Client returns a new cluster client with default options, which Close closes.
func (c *Cluster) Client() *redis.ClusterClient {
	return own(&c.owned, redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs()}))
}

// Locate returns key's slot, and its primary according to the first node that
// answers. A frozen node makes it slow.
func (c *Cluster) Locate(key string) (slot int, primary *Server, err error) {
	ctx, nodes := context.Background(), c.Nodes()
	for _, node := range nodes {
		pipe := node.admin.Pipeline()
		keySlot, ranges := pipe.ClusterKeySlot(ctx, key), pipe.ClusterSlots(ctx)
		if _, err = pipe.Exec(ctx); err != nil {
			continue
		}
		slot = int(keySlot.Val())
		for _, r := range ranges.Val() {
			if i := slices.Index(addrs(nodes), r.Nodes[0].Addr); r.Start <= slot && slot <= r.End && i >= 0 {
				return slot, nodes[i], nil
			}
		}
		err = fmt.Errorf("slot %d has no primary", slot)
	}
	return 0, nil, fmt.Errorf("locate %q: %w", key, err)
}

// Failover has replica take over from its primary, which must be up, with no
// loss of writes. It returns once the old primary acknowledges as a replica.
func (c *Cluster) Failover(replica *Server) error {
	if err := replica.do("cluster", "failover"); err != nil {
		return err
	}
	if err := c.AwaitPrimary(replica); err != nil {
		return err
	}
	return replica.AwaitReplica()
}

// AwaitPrimary returns once node calls itself a primary.
func (c *Cluster) AwaitPrimary(node *Server) error {
	return await(node.Addr()+" to be a primary", func() error { return node.says("role:master", 1, "info", "replication") })
}

// Close stops every server and client of the cluster.
func (c *Cluster) Close() { c.owned.close() }
