package leasehold

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wake"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Client hands out locks on one Redis deployment. It is safe for concurrent
// use, and a process needs only one.
type Client struct {
	config
	session  *store.Session
	layout   wire.Layout
	store    store.Store
	hub      *wake.Hub
	reporter reporter

	calls atomic.Int64 // How many acquisitions and unlocks are under way.
	// Shutdown closes draining, and Close closes both. Each is closed under mu.
	draining, closed chan struct{}

	// mu guards the watchdog, and every hold, part and lease. Nothing that blocks,
	// and no code of the user's, runs under it.
	mu       sync.Mutex
	watchdog watchdog
	lookout  lookout
}

// replaced is called when another server starts to answer. It may lack any hold, and
// the subscriptions are still with the old one.
func (c *Client) replaced() {
	c.hub.Reset()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watchdog.checkAll(c.now())
}

// usable says why a call should not even start.
func (c *Client) usable(ctx context.Context) error { return fault.Stopped(ctx, c.closed) }

func (c *Client) now() clock.Instant { return c.session.Clock.Now() }

// warn logs without blocking.
func (c *Client) warn(message string, err error) {
	c.reporter.post(true, func() { c.log().Warn("leasehold: "+message, "error", err) })
}

func (c *Client) log() *slog.Logger { return cmp.Or(c.logger, slog.Default()) }
