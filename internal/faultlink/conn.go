package faultlink

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	readSize = 64 << 10
	backlog  = 1024 // chunks on their way in one direction, before the sender is pushed back
)

// chunk is the result of one read. One with no data is the end of the stream.
type chunk struct {
	data []byte
	due  time.Time
	rule *Rule
}

// conn is one client's connection. Each direction has a reader, which stamps
// chunks as they arrive, and a writer, which applies the faults in order.
type conn struct {
	link     *Link
	client   *net.TCPConn
	ctx      context.Context // ends when the connection is cut
	cancel   context.CancelFunc
	asked    atomic.Bool          // a request has come since the last reply
	awaiting atomic.Pointer[Rule] // the rule of the request that the next reply answers
}

func newConn(l *Link, client *net.TCPConn) *conn {
	ctx, cancel := context.WithCancel(context.Background())
	return &conn{link: l, client: client, ctx: ctx, cancel: cancel}
}

func (c *conn) cut() {
	c.cancel()
	_ = c.client.Close()
}

// forward returns when the server has hung up or the connection is cut.
func (c *conn) forward() {
	server, err := new(net.Dialer).DialContext(c.ctx, "tcp", *c.link.target.Load())
	if err != nil {
		return
	}
	c.link.accepted.Add(1)
	c.link.open.Add(1)

	requests, replies := make(chan chunk, backlog), make(chan chunk, backlog)
	var wg sync.WaitGroup
	wg.Go(func() {
		c.read(c.client, requests, c.onRequest)
		c.link.open.Add(-1)
	})
	wg.Go(func() { c.read(server, replies, c.onReply) })
	wg.Go(func() {
		c.write(server, requests, Requests)
		// Half a close, so that the server still runs what it has been sent.
		_ = server.(*net.TCPConn).CloseWrite()
	})
	c.write(c.client, replies, Replies)
	c.cut()
	_ = server.Close()
	wg.Wait()
}

func (c *conn) onRequest(data []byte) *Rule {
	c.link.requests.Add(1)
	c.link.requestBytes.Add(int64(len(data)))
	if !c.asked.Swap(true) {
		c.link.roundTrips.Add(1)
	}
	return c.link.take(data)
}

func (c *conn) onReply(data []byte) *Rule {
	c.link.replyBytes.Add(int64(len(data)))
	c.asked.Store(false)
	r := c.awaiting.Swap(nil)
	if r != nil {
		close(r.answered)
	}
	return r
}

func (c *conn) read(from net.Conn, out chan<- chunk, observe func([]byte) *Rule) {
	buf := make([]byte, readSize)
	for {
		n, _ := from.Read(buf) // a TCP read returns bytes or an error, never both
		next := chunk{due: time.Now().Add(time.Duration(c.link.latency.Load()) / 2)}
		if n > 0 {
			next.data = bytes.Clone(buf[:n])
			next.rule = observe(next.data)
		}
		select {
		case out <- next:
		case <-c.ctx.Done():
			return
		}
		if n == 0 {
			return
		}
	}
}

func (c *conn) write(to net.Conn, in <-chan chunk, d Direction) {
	var timer sleeper
	defer timer.close()
	for {
		var next chunk
		select {
		case next = <-in:
		case <-c.ctx.Done():
			return
		}
		timer.sleep(c.ctx, time.Until(next.due))
		if !c.admit(next.rule, d) || next.data == nil {
			return
		}
		if d == Requests && next.rule != nil {
			c.awaiting.Store(next.rule)
		}
		// A failed write must not end the other direction, which may hold a late request.
		_, _ = to.Write(next.data)
	}
}

// admit waits out r and any silence, and reports whether to deliver.
func (c *conn) admit(r *Rule, d Direction) bool {
	if r != nil && r.strikes == d {
		if r.drops {
			c.cut()
		}
		close(r.fired)
		c.await(r.released)
	}
	for c.ctx.Err() == nil {
		resumed := c.link.silence(d)
		if resumed == nil {
			return true
		}
		c.await(resumed)
	}
	return false
}

func (c *conn) await(event <-chan struct{}) {
	select {
	case <-event:
	case <-c.ctx.Done():
	}
}
