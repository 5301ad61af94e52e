package rig

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A Topology names the kind of client that a deployment takes.
type Topology string

// The topologies.
const (
	Plain    Topology = "plain"
	Sentinel Topology = "sentinel"
	Cluster  Topology = "cluster"
	Quorum   Topology = "quorum"
)

// Access says how to reach a deployment. It travels to other processes as JSON.
type Access struct {
	Topology Topology
	Addrs    []string
	// Routes, if set, maps each server's address to the one to dial in its place.
	Routes             map[string]string
	Protocol           int
	Username, Password string
}

// Direct is the Access to one server, or with several to their quorum.
func Direct(servers ...*testredis.Server) Access {
	a := Access{Topology: Plain}
	if len(servers) > 1 {
		a.Topology = Quorum
	}
	for _, s := range servers {
		a.Addrs = append(a.Addrs, s.Addr())
	}
	return a
}

// Linked returns an Access that reaches each of servers by a link of its own.
func (a Access) Linked(tb testing.TB, servers ...*testredis.Server) (Access, map[*testredis.Server]*faultlink.Link) {
	links := map[*testredis.Server]*faultlink.Link{}
	a.Routes = map[string]string{}
	for _, s := range servers {
		links[s] = faultlink.New(tb, s.Addr())
		a.Routes[s.Addr()] = links[s].Addr()
	}
	return a, links
}

// Redis returns new go-redis clients with default timeouts and retries: one, or
// one for each server of a quorum.
func (a Access) Redis() []redis.UniversalClient {
	o := redis.UniversalOptions{Addrs: slices.Clone(a.Addrs), Protocol: a.Protocol, Username: a.Username, Password: a.Password}
	if a.Routes != nil {
		o.Dialer = a.dial
	}
	switch a.Topology {
	case Sentinel:
		o.MasterName = testredis.MasterName
		return []redis.UniversalClient{redis.NewFailoverClient(o.Failover())}
	case Cluster:
		return []redis.UniversalClient{redis.NewClusterClient(o.Cluster())}
	}
	var rdbs []redis.UniversalClient
	for _, addr := range a.Addrs {
		o.Addrs = []string{addr}
		rdbs = append(rdbs, redis.NewClient(o.Simple()))
	}
	return rdbs
}

func (a Access) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	route, ok := a.Routes[addr]
	if !ok {
		return nil, fmt.Errorf("no route to %s", addr)
	}
	return new(net.Dialer).DialContext(ctx, network, route)
}

// Open returns a Client on rdbs. It logs nothing unless opts give it a logger.
func Open(rdbs []redis.UniversalClient, opts ...leasehold.Option) (*leasehold.Client, error) {
	opts = append([]leasehold.Option{leasehold.WithLogger(slog.New(slog.DiscardHandler))}, opts...)
	if len(rdbs) > 1 {
		return leasehold.NewQuorum(rdbs, opts...)
	}
	return leasehold.New(rdbs[0], opts...)
}

// Client returns a Client with connections of its own, closed when the test ends.
func (a Access) Client(tb testing.TB, opts ...leasehold.Option) *leasehold.Client {
	tb.Helper()
	return Own(tb, a.Redis(), opts...)
}

// Own is Open for a test, which closes the Client and rdbs when it ends. Unless
// opts say otherwise, its timeout is one that a busy machine can meet.
func Own(tb testing.TB, rdbs []redis.UniversalClient, opts ...leasehold.Option) *leasehold.Client {
	tb.Helper()
	c, err := Open(rdbs, append([]leasehold.Option{leasehold.WithTimeout(5 * time.Second)}, opts...)...)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		_ = c.Close()
		for _, rdb := range rdbs {
			_ = rdb.Close()
		}
	})
	return c
}
