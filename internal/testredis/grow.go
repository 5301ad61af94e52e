package testredis

import "context"

// AddPrimary starts a node with no slots and no replica, appends it to
// Primaries, and returns once it and every other node know each other.
func (c *Cluster) AddPrimary(args ...string) (*Server, error) {
	started, err := c.owned.startMany(1, clusterConfig, args)
	if err != nil {
		return nil, err
	}
	node, others := started[0], c.Nodes()
	if c.ids[node], err = node.admin.Do(context.Background(), "cluster", "myid").Text(); err != nil {
		return nil, err
	}
	c.Primaries = append(c.Primaries, node)
	for _, other := range others {
		if err := node.do("cluster", "meet", host, other.port); err != nil {
			return nil, err
		}
	}
	return node, await("the new node to be known", func() error {
		for _, other := range others {
			if err := other.says(c.ids[node], 1, "cluster", "nodes"); err != nil {
				return err
			}
		}
		return c.formed()
	})
}
