package testredis

import "context"

// AddPrimary starts a node with no slots and no replica, appends it to
// Primaries, and returns once it and every other node know each other.
func (c *Cluster) AddPrimary(args ...string) (*Server, error) {
	others := c.Nodes()
	node, err := c.join(args)
	if err != nil {
		return nil, err
	}
	c.Primaries = append(c.Primaries, node)
	return node, await("the new node to be known", func() error {
		for _, other := range others {
			if err := other.says(c.ids[node], 1, "cluster", "nodes"); err != nil {
				return err
			}
		}
		return c.formed()
	})
}

// AddSpares gives a second replica to each primary that has one, and returns
// once every node knows them and they acknowledge writes.
func (c *Cluster) AddSpares(args ...string) error {
	primaries := c.Primaries[:len(c.Replicas)]
	for _, primary := range primaries {
		node, err := c.join(args)
		if err != nil {
			return err
		}
		c.Spares = append(c.Spares, node)
		if err := c.replicate(node, primary); err != nil {
			return err
		}
	}
	if err := await("the spares to be known", c.formed); err != nil {
		return err
	}
	for _, primary := range primaries {
		if err := primary.AwaitReplicas(2); err != nil {
			return err
		}
	}
	return nil
}

// join starts a node, and has it meet every other.
func (c *Cluster) join(args []string) (*Server, error) {
	started, err := c.owned.startMany(1, clusterConfig, args)
	if err != nil {
		return nil, err
	}
	node := started[0]
	if c.ids[node], err = node.admin.Do(context.Background(), "cluster", "myid").Text(); err != nil {
		return nil, err
	}
	for _, other := range c.Nodes() {
		if err := node.do("cluster", "meet", host, other.port); err != nil {
			return nil, err
		}
	}
	return node, nil
}
