// Package mockproxy imitates what stands between a client and a hosted Redis: a
// loopback proxy that reads each command, and lets a test decide how it is answered.
// It speaks RESP2 only, as most such proxies do.
package mockproxy

import (
	"bufio"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
)

// A Handler answers one command, whose name is in lower case. If it returns "",
// the client gets no answer.
type Handler func(c *Conn, args []string) Reply

// A Proxy is safe for concurrent use.
type Proxy struct {
	listener net.Listener
	handler  Handler
	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// New listens on a free loopback port until the test ends.
func New(tb testing.TB, h Handler) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	p := &Proxy{listener: listener, handler: h}
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(client) })
		}
	})
	tb.Cleanup(p.close)
	return p
}

// Addr returns the address for clients to dial.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// close cuts every connection, and waits for the Proxy's goroutines to end.
func (p *Proxy) close() {
	_ = p.listener.Close()
	p.stop()
	p.running.Wait()
}

// A Conn is one client's connection, with those that it has opened to servers.
type Conn struct {
	ctx     context.Context
	client  *stream
	servers map[string]*stream
}

type stream struct {
	net.Conn
	in *bufio.Reader
}

// open returns a stream that is closed when the Conn ends.
func (c *Conn) open(conn net.Conn) *stream {
	context.AfterFunc(c.ctx, func() { _ = conn.Close() })
	return &stream{conn, bufio.NewReader(conn)}
}

func (p *Proxy) serve(client net.Conn) {
	ctx, cancel := context.WithCancel(p.ctx)
	defer cancel()
	c := &Conn{ctx: ctx, servers: map[string]*stream{}}
	for c.client = c.open(client); ; {
		_, args, err := read(c.client.in)
		if err != nil || len(args) == 0 {
			return
		}
		reply := Error("ERR unknown command 'hello'")
		if args[0] = strings.ToLower(args[0]); args[0] != "hello" {
			reply = p.handler(c, args)
		}
		// A failed write does not end the loop: what a client sent before it hung up still runs.
		_, _ = io.WriteString(client, string(reply))
	}
}

// UpstreamFailure is how Envoy says that it has lost its connection to a server.
var UpstreamFailure = Error("ERR upstream failure")

// Do runs a command on the server at addr. After a SUBSCRIBE, the client's
// connection belongs to that server.
func (c *Conn) Do(addr string, args ...string) Reply {
	server := c.servers[addr]
	if server == nil {
		conn, err := new(net.Dialer).DialContext(c.ctx, "tcp", addr)
		if err != nil {
			return UpstreamFailure
		}
		server = c.open(conn)
		c.servers[addr] = server
	}
	_, _ = io.WriteString(server, string(array(args))) // The read then fails too.
	if strings.HasSuffix(args[0], "subscribe") {
		c.splice(server)
		return ""
	}
	reply, _, err := read(server.in)
	if err != nil {
		delete(c.servers, addr)
		return UpstreamFailure
	}
	return reply
}

func (c *Conn) splice(server *stream) {
	var both sync.WaitGroup
	for to, from := range map[*stream]*stream{server: c.client, c.client: server} {
		both.Go(func() {
			_, _ = from.in.WriteTo(to.Conn)
			_ = to.Close()
		})
	}
	both.Wait()
}

// IsScript reports whether a command runs a script.
func IsScript(args []string) bool { return args[0] == "eval" || args[0] == "evalsha" }
