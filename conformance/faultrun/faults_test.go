//go:build unix

package faultrun

import (
	"slices"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A fault breaks something, and mends it before it returns. Where the
// deployment should work meanwhile, it demands progress before mending.
type fault struct {
	name    string
	loses   bool // whether a server may lose grants that it has made
	inflict func()
}

const keeps, loses = false, true

// outage is how long a fault may last: some leases run out in it, and some not.
const outage = shortLease * 4 / 3

// some returns n of from, in a seeded order.
func some[T any](r *run, n int, from []T) []T {
	from = slices.Clone(from)
	r.rng.Shuffle(len(from), func(i, j int) { from[i], from[j] = from[j], from[i] })
	return from[:n]
}

func (r *run) toss() bool { return r.rng.IntN(2) == 0 }

func (r *run) freezeServers(servers ...*testredis.Server) (thaw func()) {
	for _, s := range servers {
		require.NoError(r.t, s.Freeze())
	}
	return func() {
		for _, s := range servers {
			require.NoError(r.t, s.Thaw())
		}
	}
}

func (r *run) killServers(servers ...*testredis.Server) (restart func()) {
	for _, s := range servers {
		s.Kill()
	}
	return func() {
		for _, s := range servers {
			require.NoError(r.t, s.Restart())
		}
	}
}

// cutOff silences a seat's links to servers. What was sent meanwhile then
// either arrives late or is lost with its connection.
func (r *run) cutOff(s *seat, d faultlink.Direction, servers ...*testredis.Server) (mend func()) {
	for _, server := range servers {
		s.links[server].Silence(d)
	}
	lost := r.toss()
	return func() {
		for _, server := range servers {
			if lost {
				s.links[server].Cut()
			}
			s.links[server].Resume()
		}
	}
}

// endure leaves a fault for a while, and mends it.
func (r *run) endure(mend func()) {
	r.linger(outage)
	mend()
}

func (r *run) linked() *seat { return pick(r.rng, r.seats[1:]...) }

func (r *run) clientFaults() []fault {
	return []fault{
		{"kill a client", keeps, func() {
			seats := some(r, len(r.seats), r.seats)
			r.kill(seats[0])
			r.progress(seats[1:]...)
			r.start(seats[0])
		}},
		{"freeze a client", keeps, func() {
			s := pick(r.rng, r.seats...)
			r.signal(s, syscall.SIGSTOP)
			r.endure(func() { r.signal(s, syscall.SIGCONT) })
		}},
		{"cut off a client", keeps, func() {
			r.endure(r.cutOff(r.linked(), pick(r.rng, faultlink.Requests, faultlink.Replies, faultlink.Both), r.servers...))
		}},
		{"reset connections, again and again", keeps, func() {
			for range 20 {
				for _, link := range r.linked().links {
					link.Cut()
				}
				r.linger(100 * time.Millisecond)
			}
		}},
	}
}

// key returns that of a quick name, as Mutex.Key does.
func key(t target) string { return "lock:{" + t.name + "}" }

func (r *run) shard(d rig.Replicated) rig.Shard { return d.Shard(key(pick(r.rng, r.names...))) }

// stalledReplica loses whatever the primary has granted without the replica.
func (r *run) stalledReplica(d rig.Replicated) fault {
	return fault{"stall a replica, then promote it", loses, func() {
		s := r.shard(d)
		// Sentinels would choose a spare that has kept up. A cluster promotes the one that it is told to.
		if _, sharded := d.(*rig.Sharded); sharded && r.toss() {
			s = s.WithoutSpare()
		}
		resume := d.Stall(s)
		r.linger(outage)
		d.Promote(s)
		resume()
		r.progress(r.seats...)
	}}
}

func (r *run) replicaFaults(d rig.Divisible) []fault {
	failOver := func(down func(...*testredis.Server) func()) func() {
		return func() {
			s := r.shard(d)
			mend := down(s.Primary)
			d.AwaitPromotion(s)
			r.progress(r.seats...)
			mend()
		}
	}
	return []fault{
		r.stalledReplica(d),
		{"kill a primary", loses, failOver(r.killServers)},
		{"freeze a primary", loses, failOver(r.freezeServers)},
		{"kill a primary while a client is frozen", loses, func() {
			s, seats := r.shard(d), some(r, len(r.seats), r.seats)
			r.signal(seats[0], syscall.SIGSTOP)
			restart := r.killServers(s.Primary)
			d.AwaitPromotion(s)
			r.progress(seats[1:]...)
			restart()
			r.signal(seats[0], syscall.SIGCONT)
		}},
		{"kill or freeze replicas", keeps, func() {
			mend := pick(r.rng, r.killServers, r.freezeServers)(some(r, 1+r.rng.IntN(2), r.shard(d).Replicas())...)
			r.linger(outage)
			r.progress(r.seats...)
			mend()
		}},
		{"cut the network in two, with clients on both sides", loses, func() {
			s := r.shard(d)
			inside, outside := rig.Sides(d, s)
			seats := some(r, 2, r.seats[1:])
			var mendInside, mendOutside func()
			heal := rig.Partition(d, s, func() {
				mendInside, mendOutside = r.cutOff(seats[0], faultlink.Both, outside...), r.cutOff(seats[1], faultlink.Both, inside...)
				// go-redis never gives up on a sentinel that is only silent.
				for _, sentinel := range inside[1:] {
					seats[1].links[sentinel].Refuse()
					seats[1].links[sentinel].Cut()
				}
			})
			r.linger(4 * outage) // well beyond a grace
			heal()
			mendInside()
			mendOutside()
		}},
	}
}

func (r *run) sentinelFaults(w *rig.Watched) []fault {
	return append(r.replicaFaults(w),
		fault{"fail over by command", loses, func() {
			w.Promote(w.Shard(""))
			r.progress(r.seats...) // while the old primary is still writable
		}},
		fault{"fail over by command, as a client restarts", loses, func() {
			s, restarted := w.Shard(""), pick(r.rng, r.seats...)
			r.kill(restarted)
			w.Depose(s)
			r.start(restarted)
			w.AwaitSuccessor(s)
			r.linger(outage)
		}},
		fault{"kill or freeze a sentinel", keeps, func() {
			mend := pick(r.rng, r.killServers, r.freezeServers)(pick(r.rng, w.Sentinels...))
			r.progress(r.seats...)
			r.endure(mend)
		}},
	)
}

func (r *run) clusterFaults(c *rig.Sharded) []fault {
	// begin starts to move the slots of n names, of either pace, to other shards.
	begin := func(n int) (migrations []*testredis.Migration) {
		for _, t := range some(r, n, slices.Concat(r.names, targets(rig.Cluster, "slow"))) {
			from := c.Shard(key(t))
			others := slices.DeleteFunc(c.Shards(), func(s rig.Shard) bool { return s == from })
			m, err := c.BeginMigration(key(t), pick(r.rng, others...).Primary)
			require.NoError(r.t, err)
			migrations = append(migrations, m)
		}
		return migrations
	}
	// Two primaries that take slots at once can pick one epoch, and undo a move.
	finish := func(migrations []*testredis.Migration) {
		for _, m := range migrations {
			require.NoError(r.t, m.Finish())
			c.AwaitOwner(m.Slot, m.To)
		}
	}
	return append(r.replicaFaults(c),
		fault{"fail over by command", keeps, func() { require.NoError(r.t, c.Failover(pick(r.rng, r.shard(c).Replicas()...))) }},
		fault{"move slots", keeps, func() { finish(begin(4)) }},
		fault{"leave slots half moved", keeps, func() {
			migrations := begin(4)
			for _, m := range migrations {
				keys, err := m.Remaining()
				require.NoError(r.t, err)
				// How many keys there are must not change the choices that follow.
				chosen := r.rng.Uint64()
				for i, key := range keys {
					if chosen>>(i%64)&1 == 1 {
						require.NoError(r.t, m.Move(key))
					}
				}
			}
			r.endure(func() { finish(migrations) })
		}},
	)
}

func (r *run) quorumFaults() []fault {
	kill := func(n int) func() { return r.killServers(some(r, n, r.servers)...) }
	freeze := func(n int) func() { return r.freezeServers(some(r, n, r.servers)...) }
	survive := func(mend func()) {
		r.progress(r.seats...)
		r.endure(mend)
	}
	return []fault{
		{"kill a minority", loses, func() { survive(kill(1 + r.rng.IntN(2))) }},
		{"freeze a minority", keeps, func() { survive(freeze(1 + r.rng.IntN(2))) }},
		{"kill a majority", loses, func() { pick(r.rng, r.endure, func(restart func()) { restart() })(kill(3)) }},
		{"freeze a majority", keeps, func() { r.endure(freeze(3)) }},
		{"leave two clients one server in common", keeps, func() {
			order := some(r, 4, r.servers)
			mendB, mendC := r.cutOff(r.seats[1], faultlink.Both, order[:2]...), r.cutOff(r.seats[2], faultlink.Both, order[2:]...)
			survive(mendB)
			mendC()
		}},
		{"slow each link by another amount", keeps, func() {
			var links []*faultlink.Link
			for _, s := range r.seats[1:] {
				for _, server := range r.servers {
					links = append(links, s.links[server])
					s.links[server].SetLatency(upTo(r.rng, 200*time.Millisecond))
				}
			}
			r.linger(outage)
			for _, link := range links {
				link.SetLatency(0)
			}
		}},
	}
}
