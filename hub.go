package leasehold

import (
	"container/list"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/leasehold/leasehold/internal/inbox"
)

// The hub passes messages to the Client's waiters. Those in a queue all listen
// on the Client's inbox channel, the others on their lock's own. A message is
// only ever a hint: a waiter that hears nothing still checks in.
type hub struct {
	client *Client
	inbox  string
	// missed counts the notices that may have been for a waiter not yet listening.
	missed atomic.Uint64

	mu      sync.Mutex // guards the rest, and every ear and topic
	owners  map[string]*ear
	topics  map[string]*topic // by channel, while someone listens
	inboxes []connection
}

type connection struct {
	source inbox.Source
	*inbox.Inbox
}

// A topic is a channel and its listeners, oldest first.
type topic struct {
	channel string
	ears    list.List
	// oneWins is set if only one waiter can profit from a message.
	oneWins bool
	homes   []*inbox.Inbox
}

func (h *hub) init(c *Client, channel string) {
	h.client, h.inbox = c, channel
	h.owners, h.topics = map[string]*ear{}, map[string]*topic{}
}

// channel is where the release of a lock without a queue is announced.
func (c *Client) channel(key string, kind Kind) string {
	if c.redisson {
		return redissonChannel(key, kind)
	}
	return key
}

// listen subscribes the waiter to what its latest attempt found, and reports
// whether it can expect to hear.
func (h *hub) listen(w *waiter) (live bool) {
	c, e := h.client, w.ear
	sources, sharded := make([]inbox.Source, 0, 5), false
	for _, rdb := range c.rdbs {
		sources = append(sources, rdb)
	}
	if c.redisson {
		// A sharded channel is heard only on the node that has its slot.
		if node := c.servers[0].Node(w.key); node != nil {
			sources[0], sharded = node, true
		}
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if c.isClosed() {
		return false
	}
	joined := e.topic == nil || e.topic.channel != w.channel || e.owner != w.owner
	if joined {
		h.join(w)
	}
	t := e.topic
	for i, source := range sources {
		home := h.connect(i, source, sharded)
		if i == len(t.homes) {
			t.homes = append(t.homes, home)
		} else if t.homes[i] != home {
			t.homes[i].Leave(t.channel)
			t.homes[i] = home
		}
		live = home.Listen(t.channel) || live
	}
	// A message may have come between the attempt and now.
	if joined && live && (w.owner == "" || h.missed.Load() != w.missed) {
		e.look = 0
	}
	return live
}

func (h *hub) join(w *waiter) {
	e := w.ear
	h.part(e)
	t := h.topics[w.channel]
	if t == nil {
		t = &topic{channel: w.channel, oneWins: w.owner == "" && w.lock.kind == KindMutex}
		h.topics[w.channel] = t
	}
	e.topic, e.element, e.owner = t, t.ears.PushBack(e), w.owner
	if e.owner != "" {
		h.owners[e.owner] = e
	}
}

// connect returns the inbox of a server, or of a cluster's node.
func (h *hub) connect(server int, source inbox.Source, node bool) *inbox.Inbox {
	c := h.client
	open := func(source inbox.Source) {
		h.inboxes = append(h.inboxes, connection{source, inbox.New(source, inbox.Config{
			Sharded: len(h.inboxes) >= len(c.rdbs), Timeout: c.timeout, Needed: h.needed, Message: h.message, Gap: h.gap,
		})})
	}
	for len(h.inboxes) < len(c.rdbs) {
		open(c.rdbs[len(h.inboxes)])
	}
	if node {
		server = slices.IndexFunc(h.inboxes, func(conn connection) bool { return conn.source == source })
		if server < 0 {
			server = len(h.inboxes)
			open(source)
		}
	}
	return h.inboxes[server].Inbox
}

func (h *hub) leave(e *ear) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.part(e)
}

func (h *hub) part(e *ear) {
	t := e.topic
	if t == nil {
		return
	}
	first := t.ears.Front() == e.element
	t.ears.Remove(e.element)
	delete(h.owners, e.owner)
	e.topic = nil
	switch {
	case t.ears.Len() > 0:
		if first && t.oneWins {
			t.wake(false) // the message may have been spent on this one
		}
	case t.channel == h.inbox:
		// The subscription stays. A map never shrinks, so the emptied one goes.
		delete(h.topics, t.channel)
		h.owners = map[string]*ear{}
	default:
		delete(h.topics, t.channel)
		for _, home := range t.homes {
			home.Leave(t.channel)
		}
	}
}

func (t *topic) wake(all bool) {
	for element := t.ears.Front(); element != nil; element = element.Next() {
		element.Value.(*ear).tell(0)
		if !all {
			return
		}
	}
}

// tell has the waiter look again no later than at.
func (e *ear) tell(at instant) {
	e.look = min(e.look, at)
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

func (h *hub) lookOf(e *ear) instant {
	h.mu.Lock()
	defer h.mu.Unlock()
	return e.look
}

// forget clears what an ear has heard, and returns its offer.
func (h *hub) forget(e *ear) notice {
	h.mu.Lock()
	defer h.mu.Unlock()
	offer := e.offer
	e.look, e.offer = never, notice{}
	return offer
}

func (h *hub) message(channel, payload string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if channel != h.inbox {
		if t := h.topics[channel]; t != nil {
			t.wake(!t.oneWins)
		}
		return
	}
	n, ok := parseNotice(payload)
	switch e := h.owners[n.owner]; {
	case !ok:
	case e == nil:
		h.missed.Add(1)
	case n.offer:
		e.offer = n
		e.tell(0)
	default:
		e.tell(h.client.now().add(millis(n.n + 1)))
	}
}

func (h *hub) gap(channel string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.missed.Add(1)
	if t := h.topics[channel]; t != nil {
		t.wake(true)
	}
}

// listens reports whether this Client is one of a channel's subscribers.
func (h *hub) listens(channel string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.topics[channel] != nil
}

func (h *hub) needed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.topics) > 0
}

func (h *hub) each(f func(*inbox.Inbox)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, conn := range h.inboxes {
		f(conn.Inbox)
	}
}

// reset moves the subscriptions after a failover, which leaves them connected
// to the old primary.
func (h *hub) reset() { h.each((*inbox.Inbox).Reset) }

func (h *hub) close() { h.each((*inbox.Inbox).Close) }

func (h *hub) idle() bool {
	idle := true
	h.each(func(in *inbox.Inbox) { idle = idle && in.Idle() })
	return idle
}
