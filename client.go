package leasehold

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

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

	acquiring atomic.Int64  // How many acquisitions are under way, which Close waits for.
	closed    chan struct{} // It is closed under mu.

	// mu guards the watchdog, and every hold, part and lease. Nothing that blocks,
	// and no code of the user's, runs under it.
	mu       sync.Mutex
	watchdog watchdog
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
	holds, ops := c.watchdog.stop()
	c.mu.Unlock()
	c.store.Send(ops)
	for _, h := range holds {
		h.cancel(h.lock.wrap(ErrClosed))
	}

	c.hub.Close()
	c.store.Close()
	for deadline := c.now().Add(c.timeout); !c.idle() && c.now() < deadline; {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func (c *Client) idle() bool {
	return c.acquiring.Load() == 0 && c.store.Settled() && c.store.Idle() && c.hub.Idle() && c.reporter.idle()
}

func (c *Client) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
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
