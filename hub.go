package leasehold

import (
	"container/list"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/inbox"
)

// The hub passes messages to the Client's waiters. Those in a queue all listen
// on the Client's inbox channel, the others on their lock's own. A message is
// only ever a hint: a waiter that hears nothing still checks in.
type hub struct {
	client *Client
	inbox  string
	// missed counts the notices that found no listener. A waiter listens only
	// once it has been refused, and its offer can beat that reply.
	missed atomic.Uint64

	mu      sync.Mutex // guards the rest, and every ear and topic
	recent  [32]notice // the latest of those, in a ring
	owners  map[string]*ear
	topics  map[string]*topic // by channel, while someone listens
	inboxes map[place]*inbox.Inbox
}

// A place is where an inbox connects: a server, or one node of a cluster.
type place struct {
	server int
	node   *redis.Client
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
	h.inboxes = map[place]*inbox.Inbox{}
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
	// On a cluster, listen at the lock's own node. A sharded channel is heard
	// nowhere else, and the bus to other nodes can hold a message for 40 ms.
	nodes := make([]*redis.Client, 0, 5)
	for _, s := range c.servers {
		nodes = append(nodes, s.Node(w.key))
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
	for i, node := range nodes {
		home := h.connect(i, node)
		if i == len(t.homes) {
			t.homes = append(t.homes, home)
		} else if t.homes[i] != home && t.channel != h.inbox {
			t.homes[i].Leave(t.channel)
			t.homes[i] = home
		}
		live = home.Listen(t.channel) || live
	}
	if joined && live {
		h.catchUp(w)
	}
	return live
}

// catchUp gives a new listener what came between its attempt and now.
func (h *hub) catchUp(w *waiter) {
	size, end := uint64(len(h.recent)), h.missed.Load()
	if w.owner == "" || end-w.missed > size {
		w.ear.tell(0)
		return
	}
	for i := w.missed; i < end; i++ {
		if n := h.recent[i%size]; n.owner == w.owner {
			h.deliver(w.ear, n)
		}
	}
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

func (h *hub) connect(server int, node *redis.Client) *inbox.Inbox {
	c, at := h.client, place{server, node}
	if h.inboxes[at] == nil {
		var source inbox.Source = c.rdbs[server]
		if node != nil {
			source = node
		}
		h.inboxes[at] = inbox.New(source, inbox.Config{
			Sharded: c.redisson && node != nil, Timeout: c.timeout, Needed: h.needed, Message: h.message, Gap: h.gap,
		})
	}
	return h.inboxes[at]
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
	signal(e.wake)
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
	if e := h.owners[n.owner]; ok && e != nil {
		h.deliver(e, n)
	} else if ok {
		h.recent[(h.missed.Add(1)-1)%uint64(len(h.recent))] = n
	}
}

func (h *hub) deliver(e *ear, n notice) {
	if n.offer {
		e.offer = n
		e.tell(0)
	} else {
		e.tell(h.client.now().add(millis(n.n + 1)))
	}
}

func (h *hub) gap(channel string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.missed.Add(uint64(len(h.recent)) + 1) // more than anyone can catch up on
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
	for _, in := range h.inboxes {
		f(in)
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
