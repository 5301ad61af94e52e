package testredis

import (
	"context"
	"fmt"
)

// Migration is a slot on its way between two primaries.
type Migration struct {
	Slot     int
	From, To *Server
	cluster  *Cluster
}

// BeginMigration marks key's slot as migrating to the primary to, and moves no
// key yet. With a nil to it picks another of the current primaries.
func (c *Cluster) BeginMigration(key string, to *Server) (*Migration, error) {
	slot, from, err := c.Locate(key)
	if err != nil {
		return nil, err
	}
	for _, node := range c.Nodes() {
		if to == nil && node != from && node.says("role:master", 1, "info", "replication") == nil {
			to = node
		}
	}
	if to == nil || to == from {
		return nil, fmt.Errorf("slot %d needs another primary to move to", slot)
	}
	if err := to.do("cluster", "setslot", slot, "importing", c.ids[from]); err != nil {
		return nil, err
	}
	if err := from.do("cluster", "setslot", slot, "migrating", c.ids[to]); err != nil {
		return nil, err
	}
	return &Migration{Slot: slot, From: from, To: to, cluster: c}, nil
}

// MoveSlot moves key's slot, with all its keys, in one go.
func (c *Cluster) MoveSlot(key string, to *Server) error {
	m, err := c.BeginMigration(key, to)
	if err != nil {
		return err
	}
	return m.Finish()
}

// Remaining returns up to 1,000 of the slot's keys that have yet to move.
func (m *Migration) Remaining() ([]string, error) {
	return m.From.admin.ClusterGetKeysInSlot(context.Background(), m.Slot, 1000).Result()
}

// Move moves keys together, and passes over any that do not exist.
func (m *Migration) Move(keys ...string) error {
	args := []any{"migrate", host, m.To.port, "", 0, 5000, "keys"}
	for _, key := range keys {
		args = append(args, key)
	}
	return m.From.do(args...)
}

// Finish moves the remaining keys, and hands the slot over. The other nodes
// hear of it a moment later.
func (m *Migration) Finish() error {
	for {
		keys, err := m.Remaining()
		if err != nil {
			return err
		}
		if len(keys) == 0 {
			break
		}
		if err := m.Move(keys...); err != nil {
			return err
		}
	}
	if err := m.To.do("cluster", "setslot", m.Slot, "node", m.cluster.ids[m.To]); err != nil {
		return err
	}
	return m.From.do("cluster", "setslot", m.Slot, "node", m.cluster.ids[m.To])
}
