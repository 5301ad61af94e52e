package leasehold

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/plainkey"
	"github.com/leasehold/leasehold/internal/quorum"
	"github.com/leasehold/leasehold/internal/redisson"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wake"
	"github.com/leasehold/leasehold/internal/wire"
)

// This file alone acts on the modes. It picks a layout and a Store for each, and the
// rest of the package works through those two.

// New returns a Client for a plain, failover or cluster client. It does no I/O.
func New(rdb redis.UniversalClient, opts ...Option) (*Client, error) {
	cfg, err := newConfig(opts)
	if err = cmp.Or(err, checkRedis(rdb)); err != nil {
		return nil, fmt.Errorf("leasehold: %w", err)
	}
	c := newClient(cfg)
	if cfg.redisson {
		c.layout = redisson.Layout{Prefix: cfg.prefix, Lease: cfg.lease}
		c.store = redisson.NewStore(c.addServer(rdb, false), c.session.Clock, c.hub.Listens)
	} else {
		c.store = c.withPlainKeys(c.addServer(rdb, true))
	}
	return c, nil
}

// NewQuorum returns a Client that holds each lock on a majority of three or more
// independent servers, as Redlock does. It offers [Mutex] and [MultiMutex], with
// no queue and no fencing tokens. It does no I/O.
//
// Every process must list the same servers. One that restarts without its data
// must stay away for longer than the longest lease.
func NewQuorum(rdbs []redis.UniversalClient, opts ...Option) (*Client, error) {
	cfg, err := newConfig(opts)
	if err = cmp.Or(err, checkQuorum(rdbs, cfg)); err != nil {
		return nil, fmt.Errorf("leasehold: %w", err)
	}
	c := newClient(cfg)
	servers := make([]*store.Server, len(rdbs))
	for i, rdb := range rdbs {
		servers[i] = c.addServer(rdb, false)
	}
	c.store = c.withPlainKeys(quorum.New(c.session, servers))
	return c, nil
}

// newClient returns a Client in the native layout, which has no Store yet.
func newClient(cfg config) *Client {
	c := &Client{config: cfg, layout: wire.Native{Prefix: cfg.prefix}, draining: make(chan struct{}), closed: make(chan struct{})}
	c.session = store.NewSession(cfg.redisContext, cfg.timeout, c.warn)
	c.watchdog = watchdog{client: c, armed: clock.Never}
	c.hub = wake.NewHub(wake.Config{
		Clock: c.session.Clock, Timeout: cfg.timeout, Inbox: wire.Inbox(cfg.prefix, c.session.ID), Sharded: cfg.redisson,
	})
	return c
}

// addServer returns the Store of one deployment, and has the hub listen there.
// With bare, it may grant a mutex without its record.
func (c *Client) addServer(rdb redis.UniversalClient, bare bool) *store.Server {
	s := store.NewServer(c.session, rdb, store.Config{
		Script: script(), Layout: c.layout, Prefix: c.prefix, Replicas: c.replicas, Bare: bare,
		Replaced: c.replaced, Notice: c.hub.Notice, Spent: c.spent,
	})
	c.hub.Add(s)
	return s
}

// withPlainKeys returns s, wrapped if [WithPlainKeys] asks for that.
func (c *Client) withPlainKeys(s store.Store) store.Store {
	if c.plainKey == nil {
		return s
	}
	return plainkey.NewStore(s, c.session, func(key string) string { return c.plainKey(c.layout.Name(key)) })
}

// checkRedis refuses the clients that cannot be made safe, also inside a wrapper.
func checkRedis(rdb redis.UniversalClient) error {
	layers := goredis.Layers(rdb)
	// The types go by name, since older releases of go-redis lack some of them.
	switch fmt.Sprintf("%T", layers[len(layers)-1]) {
	case "<nil>":
		return invalid("the Redis client is nil")
	case "*redis.Ring", "redis.Ring":
		return invalid("a Ring moves keys between shards when one fails, and can then grant a lock twice; " +
			"use a Client, a ClusterClient, or NewQuorum over the shards")
	case "*redis.MultiDBClient":
		return invalid("a MultiDBClient switches between active-active databases, and each can grant the same lock; " +
			"use a client for one database, or NewQuorum over independent servers")
	case "*redis.AutoPipeliner":
		return invalid("an AutoPipeliner hides which server a command goes to; pass the client that it wraps")
	}
	return nil
}

func checkQuorum(rdbs []redis.UniversalClient, cfg config) error {
	switch {
	case len(rdbs) < 3:
		return invalid("a quorum of %d servers survives no failure; give it 3 or more, or use New", len(rdbs))
	case cfg.redisson:
		return invalid("Redisson's locks live on one server; use New with WithRedisson")
	}
	for i, rdb := range rdbs {
		if err := checkRedis(rdb); err != nil {
			return err
		}
		if j := slices.IndexFunc(rdbs[:i], func(other redis.UniversalClient) bool { return sameServer(rdb, other) }); j >= 0 {
			return fmt.Errorf("servers %d and %d: %w", j, i, quorum.ErrSameServer)
		}
	}
	return nil
}

// sameServer catches what shows without I/O. Replies give away the rest.
func sameServer(a, b redis.UniversalClient) bool {
	if reflect.ValueOf(a).Comparable() && a == b {
		return true
	}
	x, okX := goredis.As[*redis.Client](a)
	y, okY := goredis.As[*redis.Client](b)
	// Every failover client has the same stand-in for an address.
	return okX && okY && x.Options().Addr == y.Options().Addr && x.Options().Addr != "FailoverClient"
}
