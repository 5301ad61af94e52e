package rig

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A Pair is a primary and a replica for plain clients. The test is its operator.
type Pair struct {
	tb        testing.TB
	started   *testredis.Pair
	roles     Shard
	addresses []*faultlink.Link
}

// NewPair starts a Pair.
func NewPair(tb testing.TB) *Pair {
	tb.Helper()
	p := testredis.NewPair(tb)
	return &Pair{tb: tb, started: p, roles: Shard{Primary: p.Primary, Replica: p.Replica}}
}

// AddSpare implements Replicated.
func (p *Pair) AddSpare() {
	require.NoError(p.tb, p.started.AddSpare())
	p.roles.Spare = p.started.Spare
}

// Access implements Replicated. It stays with the server that is now the primary.
func (p *Pair) Access() Access { return Direct(p.roles.Primary) }

// Address returns a new address that moves with each promotion, as a hosted
// service's does. Connections that are open by then stay where they are.
func (p *Pair) Address() *faultlink.Link {
	link := faultlink.New(p.tb, p.roles.Primary.Addr())
	p.addresses = append(p.addresses, link)
	return link
}

// Servers implements Replicated.
func (p *Pair) Servers() []*testredis.Server { return p.roles.Servers() }

// Shard implements Replicated.
func (p *Pair) Shard(string) Shard { return p.roles }

// Stall implements Replicated.
func (p *Pair) Stall(s Shard) func() { return relayAndSilence(p.tb, s) }

// Promote implements Replicated. The other servers hear nothing of it until Settle.
func (p *Pair) Promote(s Shard) {
	Do(p.tb, s.Replica, "replicaof", "no", "one")
	p.roles = shardOf(s.Replica, p.Servers()...)
	for _, link := range p.addresses {
		link.Retarget(s.Replica.Addr())
	}
}

// AwaitPromotion implements Replicated.
func (p *Pair) AwaitPromotion(s Shard) { p.Promote(s) }

// Settle implements Replicated.
func (p *Pair) Settle() {
	Await(p.tb, "the replicas to follow", p.roles.attach)
	p.roles.awaitReplicas(p.tb)
}

func relayAndSilence(tb testing.TB, s Shard) (resume func()) {
	link := faultlink.New(tb, s.Primary.Addr())
	for _, replica := range s.Replicas() {
		Do(tb, replica, "replicaof", "127.0.0.1", port(link.Addr()))
	}
	for _, replica := range s.Replicas() {
		Await(tb, "a replica to follow the relay", func() error {
			status := Info(replica, "replication", "master_link_status")
			return Want(status == "up", status)
		})
	}
	s.awaitReplicas(tb)
	link.Silence(faultlink.Both)
	return link.Resume
}

// attach points the replicas at the primary, and reports whether they follow yet.
func (s Shard) attach() error {
	for _, replica := range s.Replicas() {
		if to := port(s.Primary.Addr()); Info(replica, "replication", "master_port") != to {
			ctx, admin := context.Background(), Admin(replica)
			if err := errors.Join(admin.Do(ctx, "replicaof", "127.0.0.1", to).Err(), admin.ConfigRewrite(ctx).Err()); err != nil {
				return err
			}
		}
	}
	return s.follows()
}
