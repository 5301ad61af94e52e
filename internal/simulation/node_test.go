package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// A node is one Redis server. Its data is in the engine while it is a primary, and a
// replica has only its stream. It is guarded by world.mu.
type node struct {
	group  *group
	number int
	cutOff bool // It is on the small side of a partition.

	// life changes when the process ends, which breaks its connections.
	life    int
	down    bool
	runID   string
	started time.Time

	replica      bool
	id, formerID string // They are its replication ids.
	backlog      bool   // It has had a replica, or has been one.
	stream       []write
	feeds        []*feed

	ended   map[string]bool // It has the owners that it has seen released or replaced.
	locks   map[string][]wire.Record
	locksAt time.Duration // When locks was read, by its clock.
}

// A write is one command of the replication stream.
type write struct {
	command []any
	at      time.Time
}

// A feed is a primary's connection to one replica.
type feed struct {
	to       *node
	loadedAt time.Time // Until then the replica is loading its first copy.
	loaded   bool
	lag      time.Duration
	// stalledTo is how long nothing passes, although the primary still lists the replica.
	stalledTo time.Time
	acked     int
	ackedAt   time.Time
}

func (n *node) port() int { return 7000 + n.number }

// boot starts the process as an empty primary.
func (n *node) boot() {
	g := n.group
	*n = node{
		group: g, number: n.number, life: n.life + 1, runID: g.newID(), started: time.Now(),
		id: g.newID(), ended: map[string]bool{},
	}
}

// kill ends the process.
func (n *node) kill() {
	n.life, n.down, n.feeds = n.life+1, true, nil
	n.detach()
	for _, c := range n.group.conns {
		if c.node == n {
			c.close()
		}
	}
}

// detach closes the connection to its primary.
func (n *node) detach() {
	for _, other := range n.group.nodes {
		other.feeds = slices.DeleteFunc(other.feeds, func(f *feed) bool { return f.to == n })
	}
}

// follow makes the node a replica, which first loads a copy for that long.
func (n *node) follow(primary *node, loading time.Duration) {
	n.detach()
	if !primary.backlog {
		primary.id, primary.backlog = n.group.newID(), true // Redis does so for its first replica.
	}
	n.replica, n.backlog, n.feeds = true, true, nil
	primary.feeds = append(primary.feeds, &feed{to: n, loadedAt: time.Now().Add(loading), ackedAt: time.Now()})
}

// promote makes a replica a primary, with what it has received.
func (n *node) promote() {
	n.replica, n.id, n.formerID, n.ended = false, n.group.newID(), n.id, map[string]bool{}
	n.open()
}

// open puts the node's data in the engine.
func (n *node) open() {
	w := n.group.world
	if err := w.engine.load(n); err != nil {
		w.violate(ruleErrors, "the stream cannot be applied: %v", err)
	}
	w.inspect(n)
}

// flows reports whether anything passes between a primary and this replica.
func (f *feed) flows(from *node) bool {
	now := time.Now()
	return f.to.replica && f.to.cutOff == from.cutOff && now.After(f.stalledTo) && now.After(f.loadedAt)
}

// replicate passes on what is due. A replica acknowledges once a second, or when asked.
func (n *node) replicate(ask bool) {
	for _, f := range n.feeds {
		if !f.flows(n) {
			continue
		}
		has := len(n.stream)
		for f.loaded && has > len(f.to.stream) && time.Since(n.stream[has-1].at) < f.lag {
			has--
		}
		f.loaded, f.to.stream, f.to.id = true, n.stream[:has:has], n.id
		if ask || time.Since(f.ackedAt) >= time.Second {
			f.acked, f.ackedAt = offset(has), time.Now()
		}
	}
}

// offset is the replication offset after so many writes. Only a replica that is
// still loading is at 0.
func offset(writes int) int { return 1 + writes }

// acknowledged counts the replicas that are known to have so many writes.
func (n *node) acknowledged(writes int) (count int) {
	n.replicate(true)
	for _, f := range n.feeds {
		if f.acked >= offset(writes) {
			count++
		}
	}
	return count
}

// secondsSince is a difference of whole seconds, as in Redis.
func secondsSince(t time.Time) int64 { return time.Now().Unix() - t.Unix() }

func (n *node) replicationInfo() string {
	role, backlog := "master", 0
	if n.replica {
		role = "slave"
	}
	if n.backlog {
		backlog = 1
	}
	var b strings.Builder
	fmt.Fprintf(&b, "# Replication\r\nrole:%s\r\nconnected_slaves:%d\r\n", role, len(n.feeds))
	for i, f := range n.feeds {
		fmt.Fprintf(&b, "slave%d:ip=127.0.0.1,port=%d,state=online,offset=%d,lag=%d\r\n", i, f.to.port(), f.acked, secondsSince(f.ackedAt))
	}
	fmt.Fprintf(&b, "master_replid:%s\r\nmaster_replid2:%040s\r\nmaster_repl_offset:%d\r\nrepl_backlog_active:%d\r\n",
		n.id, n.formerID, offset(len(n.stream)), backlog)
	return b.String()
}

// serverInfo has what the library reads from all the other sections.
func (n *node) serverInfo() string {
	return fmt.Sprintf("run_id:%s\r\ntcp_port:%d\r\nuptime_in_seconds:%d\r\ncluster_enabled:0\r\ntotal_net_repl_input_bytes:%d\r\n",
		n.runID, n.port(), secondsSince(n.started), len(n.formerID))
}

func (n *node) sentinelCount() int { return len(n.group.sentinels) }
