package redisson

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"
)

// A tap watches what one Go client sends.
type tap struct {
	mu          sync.Mutex // guards the rest, and each connection's flag
	attempts    int        // writes that ask for a lock
	latest      time.Time  // of those
	subscribers int        // open connections that have subscribed
	peak        int        // of those
}

func (p *tap) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := (&net.Dialer{}).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return &tapped{Conn: conn, tap: p}, nil
}

func (p *tap) asked() (attempts int, latest time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.attempts, p.latest
}

func (p *tap) listening() (now, peak int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.subscribers, p.peak
}

type tapped struct {
	net.Conn
	*tap
	subscribed bool
}

func (c *tapped) Write(data []byte) (int, error) {
	c.mu.Lock()
	if bytes.Contains(data, []byte("\r\ntake ")) {
		c.attempts, c.latest = c.attempts+1, time.Now()
	}
	if !c.subscribed && bytes.Contains(data, []byte("subscribe\r\n")) {
		c.subscribed = true
		c.subscribers++
		c.peak = max(c.peak, c.subscribers)
	}
	c.mu.Unlock()
	return c.Conn.Write(data)
}

func (c *tapped) Close() error {
	c.mu.Lock()
	if c.subscribed {
		c.subscribed = false
		c.subscribers--
	}
	c.mu.Unlock()
	return c.Conn.Close()
}
