// Package wake puts waiters to sleep, and wakes those that a message concerns.
//
// Waiters in a queue all listen on their Client's inbox channel, and the others on
// their lock's own channel. A message is only ever a hint: a waiter that hears
// nothing still checks in.
package wake

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/inbox"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Server is a deployment that messages come from.
type Server interface {
	// Home returns the client through which to hear of the lock at key, and whether
	// that is one node of a cluster. It does no I/O.
	Home(key string) (rdb redis.UniversalClient, node bool)
}

// Config describes a Hub.
type Config struct {
	Clock   clock.Clock
	Timeout time.Duration
	// Inbox is the channel of the Client's notices.
	Inbox string
	// Sharded has a cluster's nodes asked for sharded channels too.
	Sharded bool
}

// A Hub keeps the subscriptions of one Client. It is safe for concurrent use.
type Hub struct {
	cfg     Config
	servers []Server
	// missed counts the notices that found no listener. A waiter listens only once it
	// has been refused, and its reservation can beat that reply.
	missed atomic.Uint64

	mu      sync.Mutex      // It guards the rest, and every listener, line and topic.
	recent  [32]wire.Notice // The latest of those notices, in a ring.
	owners  map[string]*listener
	topics  map[string]*topic // They are kept by channel, while someone listens.
	lines   int               // How many the topics have in all.
	counter int64             // It orders the waiters that have no place in a queue.
	inboxes map[home]*post
	leaving []*inbox.Inbox // They are closed, and their goroutines may not have ended yet.
	sweeper *time.Timer
	closed  bool
}

// A home is where an inbox connects: a server, or one node of a cluster.
type home struct {
	server int
	node   *redis.Client
}

// A post is an inbox, and what it was last used for.
type post struct {
	*inbox.Inbox
	key  string
	used bool // A waiter has listened there since the last sweep.
	// shards says the same of each lock whose notices are heard within its shard.
	shards map[string]bool
}

// A topic is a channel and its listeners.
type topic struct {
	channel string
	lines   map[lineID]*line
	// oneWins is set if only one waiter can profit from a message.
	oneWins bool
	inboxes []*inbox.Inbox // There is one for each server.
}

// A listener is the part of a Waiter that the Hub writes to.
type listener struct {
	bell        clock.Bell
	owner       string
	topic       *topic
	line        *line
	arrival     int64
	place       int // It counts from 1 at the back of the line, and is 0 at the front.
	lookAt      clock.Instant
	reservation *wire.Reservation
}

// NewHub returns a Hub that has no servers yet.
func NewHub(cfg Config) *Hub {
	return &Hub{cfg: cfg, owners: map[string]*listener{}, topics: map[string]*topic{}, inboxes: map[home]*post{}}
}

// Add adds a server. It is called before the Hub is used.
func (h *Hub) Add(s Server) { h.servers = append(h.servers, s) }

// listen subscribes a waiter to what its latest attempt found, and reports
// whether it can expect to hear.
func (h *Hub) listen(w *Waiter) (live bool) {
	// On a cluster, listen at the lock's own node. A sharded channel is heard nowhere
	// else, and the bus to other nodes can hold a message for 40 ms.
	type source struct {
		rdb  redis.UniversalClient
		node bool
	}
	sources := make([]source, 0, 5)
	for _, s := range h.servers {
		rdb, node := s.Home(w.watch.Key)
		sources = append(sources, source{rdb, node})
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return false
	}
	l := w.listener
	joined := l.topic == nil || l.topic.channel != w.watch.Channel || l.owner != w.watch.Owner
	if joined {
		h.join(l, w.watch)
	}
	l.line.outage = nil
	h.balance(l.line)
	t := l.topic
	for i, s := range sources {
		p := h.connect(i, s.rdb, s.node, w.watch.Key)
		in := p.Inbox
		if i == len(t.inboxes) {
			t.inboxes = append(t.inboxes, in)
		} else if t.inboxes[i] != in && t.channel != h.cfg.Inbox {
			t.inboxes[i].Leave(t.channel)
			t.inboxes[i] = in
		}
		if s.node && l.owner != "" {
			// Until this is in place, the script falls back on the inbox itself.
			p.shards[w.watch.Key] = true
			in.Listen(wire.ShardInbox(w.watch.Key, h.cfg.Inbox))
		}
		live = in.Listen(t.channel) || live
	}
	if joined && live {
		h.catchUp(l, w.missed)
	}
	return live
}

// catchUp gives a new listener what came between its attempt and now.
func (h *Hub) catchUp(l *listener, since uint64) {
	size, end := uint64(len(h.recent)), h.missed.Load()
	if l.owner == "" || end-since > size {
		l.tell(0)
		return
	}
	for i := since; i < end; i++ {
		if n := h.recent[i%size]; n.Owner == l.owner {
			h.deliver(l, n)
		}
	}
}

func (h *Hub) join(l *listener, watch Watch) {
	h.part(l)
	t := h.topics[watch.Channel]
	if t == nil {
		t = &topic{channel: watch.Channel, oneWins: watch.OneWins, lines: map[lineID]*line{}}
		h.topics[watch.Channel] = t
	}
	if l.topic, l.owner, l.arrival = t, watch.Owner, watch.Arrival; l.owner != "" {
		h.owners[l.owner] = l
	} else {
		h.counter++
		l.arrival = h.counter
	}
	id := lineID{watch.Key, watch.Reader}
	n := t.lines[id]
	if n == nil {
		n = &line{id: id}
		t.lines[id] = n
		h.lines++
	}
	n.add(l)
}

func (h *Hub) balance(n *line) { n.balance(frontBudget/h.lines, h.cfg.Clock.Now()) }

func (h *Hub) part(l *listener) {
	t := l.topic
	if t == nil {
		return
	}
	n := l.line
	first := n.front[0] == l
	n.remove(l, h.cfg.Clock.Now())
	delete(h.owners, l.owner)
	l.topic = nil
	if h.balance(n); len(n.front) == 0 {
		delete(t.lines, n.id)
		h.lines--
	} else if first && t.oneWins {
		n.front[0].tell(0) // The message may have been spent on the one that left.
	}
	switch {
	case len(t.lines) > 0:
	case t.channel == h.cfg.Inbox:
		// The subscription stays. A map never shrinks, so the emptied one goes.
		delete(h.topics, t.channel)
		h.owners = map[string]*listener{}
	default:
		delete(h.topics, t.channel)
		for _, in := range t.inboxes {
			in.Leave(t.channel)
		}
	}
}

func (h *Hub) connect(server int, rdb redis.UniversalClient, node bool, key string) *post {
	at := home{server: server}
	if node {
		at.node, _ = rdb.(*redis.Client)
	}
	p := h.inboxes[at]
	if p == nil {
		kinds := func(channel string) (plain, sharded bool) {
			shardInbox := strings.HasSuffix(channel, wire.ShardInbox("", h.cfg.Inbox))
			return !shardInbox, node && (shardInbox || h.cfg.Sharded)
		}
		p = &post{shards: map[string]bool{}, Inbox: inbox.New(rdb, inbox.Config{
			Kinds: kinds, Timeout: h.cfg.Timeout, Needed: h.needed, Message: h.message, Gap: h.gap,
		})}
		h.inboxes[at] = p
	}
	if p.key, p.used = key, true; node && h.sweeper == nil {
		h.sweeper = time.AfterFunc(sweepEvery, h.sweep)
	}
	return p
}

// announce wakes those who can profit from a message on the topic's channel.
func (t *topic) announce() {
	for _, n := range t.lines {
		if t.oneWins {
			n.front[0].tell(0)
		} else {
			tellAll(n.front)
			tellAll(n.back)
		}
	}
}

func tellAll(listeners []*listener) {
	for _, l := range listeners {
		l.tell(0)
	}
}

// tell has the waiter look again no later than at.
func (l *listener) tell(at clock.Instant) {
	l.lookAt = min(l.lookAt, at)
	clock.Ring(l.bell.C)
}

func (h *Hub) message(channel, payload string) {
	if strings.HasSuffix(channel, h.cfg.Inbox) {
		h.Notice(payload)
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if t := h.topics[channel]; t != nil {
		t.announce()
	}
}

// Notice passes the script's notice to the waiter that it is for.
func (h *Hub) Notice(payload string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	n, ok := wire.ParseNotice(payload)
	if l := h.owners[n.Owner]; ok && l != nil {
		h.deliver(l, n)
	} else if ok {
		h.recent[(h.missed.Add(1)-1)%uint64(len(h.recent))] = n
	}
}

func (h *Hub) deliver(l *listener, n wire.Notice) {
	if n.Reservation != nil {
		l.reservation = n.Reservation
		l.tell(0)
	} else {
		l.tell(h.cfg.Clock.Now().Add(n.Due + time.Millisecond))
	}
}

// gap wakes those who may have missed a message on the channel. The rest follow
// as they move up.
func (h *Hub) gap(channel string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.missed.Add(uint64(len(h.recent)) + 1) // That is more than anyone can catch up on.
	if t := h.topics[channel]; t != nil {
		for _, n := range t.lines {
			tellAll(n.front)
		}
	}
}

func (h *Hub) needed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.topics) > 0
}

// Listens reports whether this Client is one of a channel's subscribers.
func (h *Hub) Listens(channel string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.topics[channel] != nil
}

// Reset moves the subscriptions after a failover, which leaves them connected to
// the old primary.
func (h *Hub) Reset() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, in := range h.inboxes {
		in.Reset()
	}
}

// Close ends the subscriptions for good.
func (h *Hub) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed = true; h.sweeper != nil {
		h.sweeper.Stop()
	}
	for _, in := range h.inboxes {
		in.Close()
	}
}

// Idle reports whether no goroutine of the Hub is running.
func (h *Hub) Idle() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, in := range h.inboxes {
		if !in.Idle() {
			return false
		}
	}
	h.leaving = slices.DeleteFunc(h.leaving, (*inbox.Inbox).Idle)
	return len(h.leaving) == 0
}
