// Package faultlink is a loopback TCP proxy that delays, silences, cuts and
// reorders traffic when a test tells it to.
package faultlink

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Direction is one way across the link, or both.
type Direction uint8

// The directions. Replies includes what the server pushes unasked.
const (
	Requests Direction = 1 << iota
	Replies
	Both = Requests | Replies
)

// Stats is what has reached a Link since it started.
type Stats struct {
	Requests     int64 // reads from clients: one for a command or a pipeline of up to 64 KiB
	RoundTrips   int64 // requests that came first on their connection, or after a reply
	RequestBytes int64
	ReplyBytes   int64
	Accepted     int64 // connections let in
	Open         int64 // of those, the ones whose client end is still open
}

// Link forwards connections to one server. It is safe for concurrent use.
type Link struct {
	target   atomic.Pointer[string]
	listener net.Listener
	latency  atomic.Int64
	wg       sync.WaitGroup

	requests, roundTrips, requestBytes, replyBytes, accepted, open atomic.Int64

	mu       sync.Mutex // guards the rest
	conns    map[*conn]struct{}
	rules    []*Rule
	refusing bool
	silent   Direction
	resumed  chan struct{} // closed and replaced by Resume
}

// Start listens on a free loopback port and forwards to the address target.
func Start(target string) (*Link, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("start a link to %s: %w", target, err)
	}
	l := &Link{listener: listener, conns: map[*conn]struct{}{}, resumed: make(chan struct{})}
	l.Retarget(target)
	l.wg.Go(l.accept)
	return l, nil
}

// New is Start for a test, which closes the Link when it ends.
func New(tb testing.TB, target string) *Link {
	tb.Helper()
	l, err := Start(target)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(l.Close)
	return l
}

// Addr returns the address for clients to dial.
func (l *Link) Addr() string { return l.listener.Addr().String() }

// Retarget sends new connections to the address target, as a change of DNS or of
// a load balancer does. Open ones stay with the server that they have.
func (l *Link) Retarget(target string) { l.target.Store(&target) }

// SetLatency adds roundTrip to every exchange, half of it each way. Bytes are
// delayed side by side, so a pipeline pays it once.
func (l *Link) SetLatency(roundTrip time.Duration) { l.latency.Store(int64(roundTrip)) }

// Silence stops all delivery in d, on new connections too, and tells nobody.
// As in TCP, the bytes and closes wait and arrive after Resume; Cut discards them.
func (l *Link) Silence(d Direction) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.silent |= d
}

// Refuse resets every new connection until Resume. Open ones carry on.
func (l *Link) Refuse() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.refusing = true
}

// Resume ends Silence and Refuse.
func (l *Link) Resume() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.silent, l.refusing = 0, false
	close(l.resumed)
	l.resumed = make(chan struct{})
}

// Cut closes every open connection, and discards what it had yet to deliver.
func (l *Link) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.conns {
		c.cut()
	}
}

// Stats returns the counts so far.
func (l *Link) Stats() Stats {
	return Stats{
		Requests:     l.requests.Load(),
		RoundTrips:   l.roundTrips.Load(),
		RequestBytes: l.requestBytes.Load(),
		ReplyBytes:   l.replyBytes.Load(),
		Accepted:     l.accepted.Load(),
		Open:         l.open.Load(),
	}
}

// Close cuts every connection and waits for the Link's goroutines to end.
func (l *Link) Close() {
	_ = l.listener.Close()
	l.Refuse()
	l.Cut()
	l.wg.Wait()
}

func (l *Link) accept() {
	for {
		client, err := l.listener.Accept()
		if err != nil {
			return
		}
		l.wg.Go(func() { l.serve(client.(*net.TCPConn)) })
	}
}

func (l *Link) serve(client *net.TCPConn) {
	c := newConn(l, client)
	defer c.cut()

	l.mu.Lock()
	if l.refusing {
		l.mu.Unlock()
		_ = client.SetLinger(0)
		return
	}
	l.conns[c] = struct{}{}
	l.mu.Unlock()

	c.forward()

	l.mu.Lock()
	delete(l.conns, c)
	l.mu.Unlock()
}

// silence returns nil if d is open, or else a channel that Resume closes.
func (l *Link) silence(d Direction) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.silent&d == 0 {
		return nil
	}
	return l.resumed
}
