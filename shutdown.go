package leasehold

import (
	"context"
	"fmt"
	"time"

	"github.com/leasehold/leasehold/internal/fault"
)

// lastMoment is how long work has to stop and unlock once Shutdown has run out of time.
const lastMoment = time.Second

// Shutdown closes the Client gracefully. It ends waits and refuses new calls with
// [ErrClosed], while work that holds a lock goes on: its lease is renewed, and its
// context still re-enters the lock, though it can take no new one. Shutdown returns nil once every hold is released
// or lost, and Redis has been told.
//
// If ctx ends first, it ends the holds' contexts with [ErrClosed], gives their
// releases a second, and returns the error of ctx. It never frees a lock under
// running work. Either way the Client is then closed, as by [Client.Close].
func (c *Client) Shutdown(ctx context.Context) error {
	defer c.Close()
	c.mu.Lock()
	c.drain()
	c.mu.Unlock()
	if c.awaitDrained(ctx) {
		return nil
	}

	c.mu.Lock()
	holds := c.watchdog.holds()
	c.mu.Unlock()
	endContexts(holds)
	moment, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastMoment)
	defer cancel()
	c.awaitDrained(moment)
	return fmt.Errorf("leasehold: shutdown with %d holds still at work: %w", len(holds), fault.Ended(ctx))
}

// drain ends waits, and refuses new calls. Client.mu is held.
func (c *Client) drain() {
	if !isDone(c.draining) {
		close(c.draining)
	}
}

// awaitDrained reports whether every hold and every release was over before ctx.
func (c *Client) awaitDrained(ctx context.Context) bool {
	tick := time.NewTicker(5 * time.Millisecond)
	defer tick.Stop()
	for {
		// Unlock counts as a call before its lease leaves the watchdog, and its release
		// reaches the Store before that call ends. So reading in this order misses none.
		c.mu.Lock()
		held := len(c.watchdog.leases)
		c.mu.Unlock()
		if held == 0 && c.calls.Load() == 0 && c.store.Settled() {
			return true
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return false
		}
	}
}

// Close ends waits, and the contexts of holds, with [ErrClosed], and stops the
// Client's goroutines. It releases no hold, since the work may still be running:
// Unlock works as before. It leaves the Redis client open. To let work finish first,
// use [Client.Shutdown].
//
// Close waits up to [WithTimeout] for places in queues to be given back. A
// goroutine that is reading from a silent server ends when go-redis gives up.
func (c *Client) Close() error {
	c.mu.Lock()
	if c.isClosed() {
		c.mu.Unlock()
		return nil
	}
	c.drain()
	close(c.closed)
	holds := c.watchdog.holds()
	ops := c.watchdog.stop()
	c.mu.Unlock()
	c.store.Send(ops)
	endContexts(holds)

	c.hub.Close()
	c.store.Close()
	for deadline := c.now().Add(c.timeout); !c.idle() && c.now() < deadline; {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func endContexts(holds []*Hold) {
	for _, h := range holds {
		h.cancel(h.lock.wrap(ErrClosed))
	}
}

func (c *Client) idle() bool {
	return c.calls.Load() == 0 && c.store.Settled() && c.store.Idle() && c.hub.Idle() && c.reporter.idle()
}

func (c *Client) isClosed() bool { return isDone(c.closed) }

// stopFor returns the channel that ends a call which takes no lock. During Shutdown,
// only work that holds a lock may still make one.
func (c *Client) stopFor(ctx context.Context) <-chan struct{} {
	for h := holdOf(ctx); h != nil; h = h.outer {
		if h.lock.client == c && h.Err() == nil {
			return c.closed
		}
	}
	return c.draining
}

func isDone(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
