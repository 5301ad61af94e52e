package simulation

import (
	"bufio"
	"context"
	"io"
	"net"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
)

// A conn is a connection that a Client has dialled: to subscribe, or to see where its
// address leads. It is guarded by world.mu.
type conn struct {
	link     *link
	node     *node
	far      net.Conn
	out      chan output
	closed   bool
	pattern  string // It and channels are what it has subscribed to.
	channels map[string]bool
}

// An output is text that is on its way to the Client.
type output struct {
	text string
	at   time.Time
}

// dial is the go-redis client's Dialer.
func (l *link) dial(context.Context, string, string) (net.Conn, error) {
	l.world.mu.Lock()
	defer l.world.mu.Unlock()
	near, far := net.Pipe()
	c := &conn{link: l, node: l.destination(), far: far, out: make(chan output, 256), channels: map[string]bool{}}
	l.group.conns = append(l.group.conns, c)
	go c.read()
	go func() {
		for o := range c.out {
			time.Sleep(time.Until(o.at))
			_, _ = io.WriteString(far, o.text) // The next read sees any failure.
		}
	}()
	return near, nil
}

func (c *conn) close() {
	if !c.closed {
		c.closed, c.pattern, c.channels = true, "", nil
		close(c.out)
		_ = c.far.Close() // A pipe's Close cannot fail.
	}
}

func (c *conn) read() {
	for reader, open := bufio.NewReader(c.far), true; open; {
		raw, err := proto.Read(reader)
		words, _ := proto.ReadStrings(raw) // It is empty after an error.
		c.link.world.mu.Lock()
		if open = err == nil && !c.closed; open {
			c.serve(words)
		} else {
			c.close()
		}
		c.link.world.mu.Unlock()
	}
}

func (c *conn) serve(words []string) {
	switch words[0] {
	case "ping":
		c.send("pong", "")
	case "info":
		c.link.world.count("dials as a witness")
		c.answer(proto.String(c.node.replicationInfo()))
	case "subscribe", "unsubscribe", "psubscribe":
		if words[0] == "psubscribe" {
			c.pattern = words[1]
		} else {
			c.channels[words[1]] = words[0] == "subscribe"
		}
		c.answer(proto.Array(proto.String(words[0]), proto.String(words[1]), proto.Int(1)))
	default:
		// go-redis shakes hands under a sync.Mutex, and the clock cannot run while that is waited for.
		c.out <- output{text: proto.Error("ERR unknown command")}
	}
}

func (c *conn) send(words ...string) { c.answer(proto.Strings(words...)) }

// answer sends text in order. An outage of the link holds it up, and a partition loses it.
func (c *conn) answer(text string) {
	l := c.link
	if c.closed || c.node.down || c.node.cutOff != l.cutOff {
		return
	}
	delay := upTo(l.dice("answer"), l.world.latency)
	if l.world.failovers && l.cut() {
		delay += outage
	}
	c.out <- output{text, l.slot(delay, 77)}
}

// publish sends a message on its way, if this connection listens on the channel.
func (c *conn) publish(channel, payload string) {
	l, w := c.link, c.link.world
	if !c.channels[channel] || c.node.cutOff != l.cutOff {
		return
	}
	r := l.dice(payload[min(36, len(payload)):]) // That leaves out the random uuid.
	delays := []time.Duration{upTo(r, w.latency)}
	switch roll := r.Float64() / w.faults / 2; {
	case roll < 0.25:
		w.count("messages dropped")
		delays = nil
	case roll < 0.75:
		w.count("messages delayed")
		delays[0] = upTo(r, longestDelay)
	case roll < 1:
		w.count("messages repeated")
		delays = append(delays, upTo(r, longestDelay))
	}
	// The worst moment for an outage is between an offer and its claim.
	cuts := strings.Contains(payload, " offer ") && r.Float64() < w.faults
	for _, delay := range delays {
		time.AfterFunc(time.Until(l.slot(delay, 78)), func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if cuts {
				l.cutUntil = time.Now().Add(outage)
			}
			if !c.closed {
				c.out <- output{text: proto.Strings("message", channel, w.arriving(l.actor, payload))}
			}
		})
	}
}
