package leasehold

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/sender"
)

// A Client hands out locks on one Redis deployment. It is safe for concurrent
// use, and a process needs only one.
type Client struct {
	config
	rdbs    []redis.UniversalClient
	servers []*sender.Sender[*request] // by rdb
	// silences are those of a quorum's servers.
	silences []silence
	// queued is set if waiters queue in Redis. Otherwise they are woken and race.
	queued  bool
	start   time.Time
	idStem  string // "<uuid>:"
	process string // "<pid> <host>"

	owners atomic.Uint64 // ids given out
	active atomic.Int64  // acquisitions and releases that Close waits for
	closed chan struct{} // closed under mu

	// The pool is the Client's own: a channel must stay in its synctest bubble.
	calls sync.Pool

	warnSameServer sync.Once

	hub      hub
	reporter reporter
	courtesy courtesy
	traffic  traffic

	// mu guards the watchdog, and every hold, part and grant. Nothing that
	// blocks, and no code of the user's, runs under it.
	mu       sync.Mutex
	watchdog watchdog
}

// New returns a Client for a plain, failover or cluster client. It does no I/O.
func New(rdb redis.UniversalClient, opts ...Option) (*Client, error) {
	return newClient([]redis.UniversalClient{rdb}, opts)
}

func newClient(rdbs []redis.UniversalClient, opts []Option) (*Client, error) {
	cfg, err := newConfig(opts)
	for _, rdb := range rdbs {
		err = cmp.Or(err, checkRedis(rdb))
	}
	if err != nil {
		return nil, fmt.Errorf("leasehold: %w", err)
	}
	id := uuid.NewString()
	host, _ := os.Hostname() // empty if unknown
	c := &Client{
		config:  cfg,
		rdbs:    slices.Clone(rdbs),
		queued:  len(rdbs) == 1 && !cfg.redisson,
		start:   time.Now(),
		idStem:  id + ":",
		process: strconv.Itoa(os.Getpid()) + " " + strings.ReplaceAll(host, "\n", ""),
		closed:  make(chan struct{}),
	}
	c.hub.init(c, cfg.prefix+"inbox:"+id)
	c.watchdog.init(c)
	for _, rdb := range rdbs {
		c.servers = append(c.servers, sender.New(rdb, sender.Config[*request]{
			Script:   script(),
			Encode:   c.encode,
			Timeout:  cfg.timeout,
			Replicas: cfg.replicas,
			Warn:     c.warn,
			Replaced: c.hub.reset,
		}))
	}
	return c, nil
}

func checkRedis(rdb redis.UniversalClient) error {
	if v := reflect.ValueOf(rdb); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return invalid("the Redis client is nil")
	}
	switch rdb.(type) {
	case interface {
		GetShardClientForKey(string) (*redis.Client, error)
	}:
		return invalid("a Ring moves keys between shards when one fails, and can then grant a lock twice; " +
			"use a Client, a ClusterClient, or NewQuorum over the shards")
	case *redis.MultiDBClient:
		return invalid("a MultiDBClient switches between active-active databases, and each can grant the same lock; " +
			"use a client for one database, or NewQuorum over independent servers")
	case *redis.AutoPipeliner:
		return invalid("an AutoPipeliner hides which server a command goes to; pass the client that it wraps")
	}
	return nil
}

// Close ends waits, and the contexts of holds, with [ErrClosed], and stops the
// Client's goroutines. It releases no hold, since the work may still be running:
// Unlock works as before. It leaves the Redis client open.
//
// Close waits up to [WithTimeout] for places in queues to be given back. A
// goroutine that is reading from a silent server ends when go-redis gives up.
func (c *Client) Close() error {
	c.mu.Lock()
	if c.isClosed() {
		c.mu.Unlock()
		return nil
	}
	close(c.closed)
	holds, claims := c.watchdog.stop()
	c.mu.Unlock()
	c.send(claims...)
	for _, h := range holds {
		h.cancel(h.claim.wrap(ErrClosed))
	}

	c.hub.close()
	for _, s := range c.servers {
		s.Close()
	}
	for deadline := c.now().add(c.timeout); !c.idle() && c.now() < deadline; {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func (c *Client) idle() bool {
	busy := func(s *sender.Sender[*request]) bool { return !s.Idle() }
	return c.active.Load() == 0 && !slices.ContainsFunc(c.servers, busy) && c.hub.idle() && c.reporter.idle()
}

func (c *Client) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

// usable says why a call should not even start.
func (c *Client) usable(ctx context.Context) error {
	switch {
	case ctx.Err() != nil:
		return ended(ctx)
	case c.isClosed():
		return ErrClosed
	}
	return nil
}

// reached reports whether a majority of the servers has ever answered.
func (c *Client) reached() bool {
	n := 0
	for _, s := range c.servers {
		if s.Reached() {
			n++
		}
	}
	return n >= c.majority()
}

// warn logs without blocking.
func (c *Client) warn(message string, err error) {
	c.reporter.post(true, func() { c.log().Warn("leasehold: "+message, "error", err) })
}

func (c *Client) log() *slog.Logger { return cmp.Or(c.logger, slog.Default()) }
