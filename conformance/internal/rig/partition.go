package rig

import (
	"context"
	"slices"
	"strings"

	"github.com/leasehold/leasehold/internal/testredis"
)

// A Divisible deployment can have its network cut in two.
type Divisible interface {
	Replicated
	// Inside returns the processes that stay with the primary in a partition.
	Inside(s Shard) []*testredis.Server
	// Isolate cuts those off from the rest, but for the replication stream,
	// which Stall cuts. Clients still reach every process.
	Isolate(s Shard) (rejoin func())
}

// Partition cuts the network between the two Sides of d, has cutClients do the
// same to the clients' links, and returns once the other side has a new primary.
func Partition(d Divisible, s Shard, cutClients func()) (heal func()) {
	rejoin, resume := d.Isolate(s), d.Stall(s)
	cutClients()
	d.AwaitPromotion(s)
	resume() // no replica follows the old primary any more
	return rejoin
}

// Sides returns the processes that a Partition leaves with the primary, and the rest.
func Sides(d Divisible, s Shard) (inside, outside []*testredis.Server) {
	inside = d.Inside(s)
	return inside, slices.DeleteFunc(d.Servers(), func(other *testredis.Server) bool { return slices.Contains(inside, other) })
}

// Inside implements Divisible.
func (c *Sharded) Inside(s Shard) []*testredis.Server { return []*testredis.Server{s.Primary} }

// Inside implements Divisible. One sentinel stays, and goes on naming the old primary.
func (w *Watched) Inside(s Shard) []*testredis.Server {
	return []*testredis.Server{s.Primary, w.Sentinels[len(w.Sentinels)-1]}
}

// Isolate implements Divisible. Sentinels find each other and the servers by
// their true addresses, so no relay fits between them. Instead each logs in under
// the name of its side, and the other side has a user of that name who may do
// nothing. On its own side the login fails, which leaves it the default user.
func (w *Watched) Isolate(s Shard) (rejoin func()) {
	inside := w.Inside(s)
	sides := func(server *testredis.Server) (own, other string) {
		if slices.Contains(inside, server) {
			return "inside", "outside"
		}
		return "outside", "inside"
	}
	for _, sentinel := range w.Sentinels {
		own, _ := sides(sentinel)
		Do(w.tb, sentinel, "sentinel", "set", testredis.MasterName, "auth-user", own, "auth-pass", own)
		Do(w.tb, sentinel, "sentinel", "config", "set", "sentinel-user", own)
		Do(w.tb, sentinel, "sentinel", "config", "set", "sentinel-pass", own)
	}
	for _, server := range w.Servers() {
		_, other := sides(server)
		Do(w.tb, server, "acl", "setuser", other, "on", ">"+other, "-@all")
		dropSentinels(server)
	}
	w.cutOff = inside[1]

	return func() {
		w.cutOff = nil
		for _, server := range w.Servers() {
			_, other := sides(server)
			Do(w.tb, server, "acl", "deluser", other)
			// A failover has written the user to the file, from which a restart would restore it.
			if slices.Contains(w.Sentinels, server) {
				Do(w.tb, server, "sentinel", "flushconfig")
			} else {
				Do(w.tb, server, "config", "rewrite")
			}
		}
	}
}

// dropSentinels closes the sentinels' connections to s, so that they log in again.
func dropSentinels(s *testredis.Server) {
	ctx := context.Background()
	for line := range strings.Lines(Admin(s).ClientList(ctx).Val()) {
		if strings.Contains(line, " name=sentinel-") {
			Admin(s).ClientKillByFilter(ctx, "id", strings.TrimPrefix(strings.Fields(line)[0], "id="))
		}
	}
}
