package embedded

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// A Link is one client's way to a Server, in memory, which a test can break.
// It works in a testing/synctest bubble, where a socket would stop the clock.
type Link struct {
	server *Server
	mute   atomic.Bool

	mu    sync.Mutex // guards the rest
	cuts  int        // calls of Cut that have not been mended
	conns map[net.Conn]struct{}
}

// Link returns a new way to the server.
func (s *Server) Link() *Link { return &Link{server: s, conns: map[net.Conn]struct{}{}} }

// Client returns a go-redis client whose connections go through the link.
func (l *Link) Client() *redis.Client {
	// The pool is never waited for: go-redis 9.19 would share that timer between synctest bubbles.
	return redis.NewClient(&redis.Options{PoolSize: 512, Addr: l.server.addr, Dialer: l.dial})
}

// Cut closes the link's connections, and each new one, until mend is called.
func (l *Link) Cut() (mend func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cuts++
	for conn := range l.conns {
		_ = conn.Close() // a pipe's Close cannot fail
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.cuts--
	}
}

// Mute discards requests from now on, and tells nobody. Messages from the server
// still arrive.
func (l *Link) Mute() { l.mute.Store(true) }

// dial never fails. After a failed dial go-redis sleeps with a mutex held, and a
// goroutine that waits for a mutex stops a bubble's clock.
func (l *Link) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	l.mu.Lock()
	defer l.mu.Unlock()
	server := l.server.mini.Server()
	if l.cuts > 0 || server == nil {
		return near, far.Close()
	}
	l.conns[far] = struct{}{}
	conn := &serverConn{Conn: far, link: l, replies: make(chan []byte, backlog), closed: make(chan struct{})}
	go conn.deliver()
	server.ServeConn(conn)
	return near, nil
}

// backlog is how many writes a client may leave unread before the server waits.
const backlog = 4096

// A serverConn is the server's end of a pipe, with a buffer for replies as a
// socket has. Without one, a client that is still writing a pipeline and the
// server that answers its first command would wait for each other.
type serverConn struct {
	net.Conn
	link    *Link
	replies chan []byte
	closed  chan struct{}
	once    sync.Once
}

func (c *serverConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.link.mute.Load() {
			return n, err
		}
	}
}

func (c *serverConn) Write(p []byte) (int, error) {
	select {
	case c.replies <- bytes.Clone(p):
		return len(p), nil
	case <-c.closed:
		return 0, net.ErrClosed
	}
}

func (c *serverConn) deliver() {
	defer c.Close()
	for {
		select {
		case reply := <-c.replies:
			if _, err := c.Conn.Write(reply); err != nil {
				return
			}
		case <-c.closed:
			return
		}
	}
}

func (c *serverConn) Close() error {
	c.once.Do(func() { close(c.closed) })
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	delete(c.link.conns, c.Conn)
	return c.Conn.Close()
}
