package leasehold

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/redis/go-redis/v9"
)

// NewQuorum returns a Client that holds each lock on a majority of three or more
// independent servers, as Redlock does. It offers [Mutex] and [MultiMutex], with
// no queue and no fencing tokens. It does no I/O.
//
// Every process must list the same servers. One that restarts without its data
// must stay away for longer than the longest lease.
func NewQuorum(rdbs []redis.UniversalClient, opts ...Option) (*Client, error) {
	if len(rdbs) < 3 {
		return nil, fmt.Errorf("leasehold: %w", invalid("a quorum of %d servers survives no failure; give it 3 or more, or use New", len(rdbs)))
	}
	c, err := newClient(rdbs, opts)
	if err != nil {
		return nil, err
	}
	c.silences = make([]silence, len(rdbs))
	if c.redisson {
		return nil, fmt.Errorf("leasehold: %w", invalid("Redisson's locks live on one server; use New with WithRedisson"))
	}
	for i, rdb := range rdbs {
		if j := slices.IndexFunc(rdbs[:i], func(other redis.UniversalClient) bool { return sameServer(rdb, other) }); j >= 0 {
			return nil, fmt.Errorf("leasehold: servers %d and %d: %w", j, i, errSameServer)
		}
	}
	return c, nil
}

var errSameServer = invalid("the quorum lists the same server twice; give it independent servers")

// sameServer catches what shows without I/O. Replies give away the rest.
func sameServer(a, b redis.UniversalClient) bool {
	if reflect.ValueOf(a).Comparable() && a == b {
		return true
	}
	x, okX := a.(*redis.Client)
	y, okY := b.(*redis.Client)
	// Every failover client has the same stand-in for an address.
	return okX && okY && x.Options().Addr == y.Options().Addr && x.Options().Addr != "FailoverClient"
}

func (c *Client) majority() int { return len(c.servers)/2 + 1 }

// forceEach is ForceUnlock on a quorum. It names the owners to remove, since a
// request that reached a slow server late would otherwise remove a successor.
func (l *lock) forceEach(ctx context.Context) (broke bool, err error) {
	// A hand-over, or an Unlock under MinHold, may rename the owner meanwhile.
	for tries := 0; !broke && tries < 3; tries++ {
		seen := l.ask(ctx, verbPeek, "")
		if seen.code != codeOK {
			return false, seen.err
		}
		broke = seen.split // no majority can confirm that
		for _, owner := range seen.texts[1:] {
			r := l.ask(ctx, verbForce, owner)
			if r.err != nil {
				return false, r.err
			}
			broke = broke || r.code == codeOK
		}
	}
	return broke, nil
}
