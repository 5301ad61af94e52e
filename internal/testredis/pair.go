package testredis

import (
	"fmt"
	"net"

	"github.com/leasehold/leasehold/internal/faultlink"
)

// Pair is a primary and its replica. The fields name the roles at the start.
type Pair struct {
	Primary, Replica *Server
	Spare            *Server // a second replica; nil until AddSpare
	owned            closers
}

// StartPair returns once the replica acknowledges writes.
func StartPair(args ...string) (*Pair, error) {
	p := new(Pair)
	if err := p.start(args); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Pair) start(args []string) (err error) {
	if p.Primary, err = Start(args...); err != nil {
		return err
	}
	p.owned.add(p.Primary.Close)
	if p.Replica, err = p.startReplica(args); err != nil {
		return err
	}
	return p.Primary.AwaitReplica()
}

func (p *Pair) startReplica(args []string) (*Server, error) {
	// In the file and not an argument, so that Sentinel can rewrite it.
	started, err := p.owned.startMany(1, fmt.Sprintf("%sreplicaof %s %d\n", dataConfig, host, p.Primary.port), args)
	if err != nil {
		return nil, err
	}
	return started[0], nil
}

// AddSpare gives Primary a second replica, and returns once both acknowledge writes.
func (p *Pair) AddSpare(args ...string) (err error) {
	if p.Spare, err = p.startReplica(args); err != nil {
		return err
	}
	return p.Primary.AwaitReplicas(2)
}

// Relay moves the replication stream onto a new link, which Close closes, and
// returns once writes are acknowledged through it. Silence(faultlink.Both) then
// stalls replication while the replica still counts as connected.
//
// Sentinels point the replica straight at a healthy primary again, but no
// sooner than SentinelFailoverTimeout later: call Relay just before the fault.
func (p *Pair) Relay() (*faultlink.Link, error) {
	link, err := faultlink.Start(p.Primary.Addr())
	if err != nil {
		return nil, err
	}
	p.owned.add(link.Close)
	_, port, _ := net.SplitHostPort(link.Addr())
	if err := p.Replica.do("replicaof", host, port); err != nil {
		return nil, err
	}
	return link, p.Primary.AwaitReplica()
}

// Promote makes the replica a primary, and tells the old primary nothing.
func (p *Pair) Promote() error { return p.Replica.do("replicaof", "no", "one") }

// Close stops every server, link and client of the topology.
func (p *Pair) Close() { p.owned.close() }
