package conformance

import (
	"fmt"
	"strings"
	"testing"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A layout is a topology, and how many replicas each of its primaries has.
type layout struct {
	topology rig.Topology
	replicas int
}

func withOneAndTwo(topologies ...rig.Topology) (layouts []layout) {
	for _, topology := range topologies {
		layouts = append(layouts, layout{topology, 1}, layout{topology, 2})
	}
	return layouts
}

// everyLayout has one quorum only, since its servers behave as plain ones do.
var everyLayout = append(withOneAndTwo(rig.Plain, rig.Sentinel, rig.Cluster), layout{rig.Quorum, 1})

// A site is a running layout, with every lock on one shard of a cluster.
type site struct {
	t     *testing.T
	parts []rig.Replicated // one, or the three of a quorum
	kinds []kind
}

func onEachLayout(t *testing.T, layouts []layout, test func(*testing.T, site)) {
	t.Parallel()
	for _, l := range layouts {
		t.Run(fmt.Sprintf("%s with %d", l.topology, l.replicas), func(t *testing.T) {
			t.Parallel()
			s := site{t: t, kinds: kinds}
			if l.topology == rig.Quorum {
				s.parts, s.kinds = []rig.Replicated{rig.NewPair(t), rig.NewPair(t), rig.NewPair(t)}, quorumKinds
			} else {
				s.parts = []rig.Replicated{replicated[l.topology](t)}
			}
			for _, d := range s.parts {
				if l.replicas == 2 {
					d.AddSpare()
				}
			}
			test(t, s)
		})
	}
}

// access reaches plain servers by addresses of its own, which follow a promotion.
func (s site) access() (a rig.Access, addresses []*faultlink.Link) {
	a = s.parts[0].Access()
	if a.Topology != rig.Plain {
		return a, nil
	}
	a.Addrs = nil
	for _, d := range s.parts {
		address := d.(*rig.Pair).Address()
		a.Addrs, addresses = append(a.Addrs, address.Addr()), append(addresses, address)
	}
	if len(s.parts) > 1 {
		a.Topology = rig.Quorum
	}
	return a, addresses
}

func (s site) client(opts ...leasehold.Option) *leasehold.Client {
	a, _ := s.access()
	return a.Client(s.t, append(opts, inOneSlot, defaultTimeout)...)
}

// load starts one with two Clients, of which the first has opts.
func (s site) load(opts ...leasehold.Option) *load {
	return startLoad(s.t, s.kinds, s.client(opts...), s.client())
}

// shards returns the one that has the locks, for each of the parts.
func (s site) shards() (shards []rig.Shard) {
	for _, d := range s.parts {
		shards = append(shards, d.Shard(oneSlot))
	}
	return shards
}

func (s site) settle() {
	for _, d := range s.parts {
		d.Settle()
	}
}

func replicaOf(t *testing.T, primary *testredis.Server, args ...string) *testredis.Server {
	host, port, _ := strings.Cut(primary.Addr(), ":")
	return testredis.New(t, append(args, "--replicaof", host, port)...)
}

// awaitInfo returns once a field of INFO replication has a value.
func awaitInfo(t *testing.T, s *testredis.Server, field, want string) {
	t.Helper()
	rig.Await(t, field+" to be "+want, func() error {
		got := rig.Info(s, "replication", field)
		return rig.Want(got == want, got)
	})
}

// records returns the keys in which Clients have noted who the primary is.
func records(t *testing.T, s *testredis.Server) []string {
	return rig.Admin(s).Keys(t.Context(), "*"+recordStem+"*").Val()
}
