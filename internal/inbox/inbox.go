// Package inbox keeps a changing set of Pub/Sub channels on one connection.
//
// go-redis neither confirms a subscription nor notices a silent connection.
// An Inbox does both, and says when messages may have been missed.
package inbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	pingEvery   = time.Second
	redialAfter = 100 * time.Millisecond
)

// A Source opens Pub/Sub connections.
type Source interface {
	Subscribe(ctx context.Context, channels ...string) *redis.PubSub
}

// Config describes an Inbox. Its functions must not block, and are called with
// no lock held.
type Config struct {
	// Kinds says whether a channel is heard with SUBSCRIBE, with SSUBSCRIBE, or with
	// both. Only the first makes it live.
	Kinds func(channel string) (plain, sharded bool)
	// Timeout is how long a ping may go unanswered.
	Timeout time.Duration
	// Needed reports whether anyone waits for a message. While nobody does,
	// the Inbox sends nothing and does not reconnect.
	Needed  func() bool
	Message func(channel, payload string)
	// Gap is called when a subscription starts or ends: messages on that
	// channel may have been missed.
	Gap func(channel string)
}

// An Inbox is safe for concurrent use. Its methods do no I/O.
type Inbox struct {
	source  Source
	cfg     Config
	ctx     context.Context
	stop    context.CancelFunc
	changed chan struct{}
	reset   atomic.Bool

	mu       sync.Mutex      // guards the rest
	channels map[string]bool // wanted; true once confirmed
	dirty    map[string]bool // listened to or left since the connection last caught up
	running  bool
	listened time.Time
}

// New returns an Inbox, which connects when it is first given a channel.
func New(source Source, cfg Config) *Inbox {
	in := &Inbox{source: source, cfg: cfg, changed: make(chan struct{}, 1), channels: map[string]bool{}, dirty: map[string]bool{}}
	in.ctx, in.stop = context.WithCancel(context.Background())
	return in
}

// Listen adds a channel if it is new, and reports whether it is live. A failed
// connection is replaced only while Listen is called every second or so.
func (in *Inbox) Listen(channel string) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.listened = time.Now()
	live, known := in.channels[channel]
	if !known {
		in.channels[channel] = false
		in.touch(channel)
	}
	if !in.running && in.ctx.Err() == nil {
		in.running = true
		go in.run()
	}
	return live
}

// Leave removes a channel.
func (in *Inbox) Leave(channel string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	delete(in.channels, channel)
	in.touch(channel)
}

// Reset replaces the connection.
func (in *Inbox) Reset() {
	in.reset.Store(true)
	in.signal()
}

// Close ends the connection for good.
func (in *Inbox) Close() { in.stop() }

// Idle reports whether no goroutine of the Inbox is running.
func (in *Inbox) Idle() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return !in.running
}

func (in *Inbox) touch(channel string) {
	in.dirty[channel] = true
	in.signal()
}

func (in *Inbox) signal() {
	select {
	case in.changed <- struct{}{}:
	default:
	}
}

func (in *Inbox) run() {
	for {
		in.connect()
		select {
		case <-in.ctx.Done():
		case <-time.After(redialAfter):
		}
		needed := in.cfg.Needed()
		in.mu.Lock()
		// Whoever still wants this server calls Listen again when it next polls.
		in.running = needed && time.Since(in.listened) < 2*pingEvery && len(in.channels) > 0 && in.ctx.Err() == nil
		running := in.running
		in.mu.Unlock()
		if !running {
			return
		}
	}
}

// connect serves one connection until it fails or has no channels. A failed one
// is never left to go-redis to restore: it would ask for all the sharded
// channels in one command, which a cluster refuses.
func (in *Inbox) connect() {
	ctx, cancel := context.WithCancel(in.ctx)
	conn := &connection{Inbox: in, pubsub: in.source.Subscribe(ctx), subscribed: map[string]bool{}}
	in.reset.Store(false)
	in.mu.Lock()
	for channel := range in.channels {
		in.dirty[channel] = true
	}
	in.mu.Unlock()

	var reader sync.WaitGroup
	if conn.catchUp(ctx) == nil && len(conn.subscribed) > 0 {
		reader.Go(func() {
			defer cancel()
			conn.read(ctx)
		})
		conn.tend(ctx)
	}
	cancel()
	_ = conn.pubsub.Close() // it is being discarded
	reader.Wait()
	for channel := range conn.subscribed {
		in.mark(channel, false)
	}
}

// mark records whether a wanted channel is live.
func (in *Inbox) mark(channel string, live bool) {
	in.mu.Lock()
	was, wanted := in.channels[channel]
	if wanted {
		in.channels[channel] = live
	}
	in.mu.Unlock()
	if wanted && (live || was) {
		in.cfg.Gap(channel)
	}
}

type connection struct {
	*Inbox
	pubsub     *redis.PubSub
	subscribed map[string]bool // used by the Inbox's own goroutine only
	heard      atomic.Bool     // since the last ping
}

func (c *connection) tend(ctx context.Context) {
	tick := time.NewTicker(pingEvery)
	defer tick.Stop()
	var pinged time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
			if c.reset.Load() || c.catchUp(ctx) != nil {
				return
			}
		case now := <-tick.C:
			switch {
			case len(c.subscribed) == 0:
				return
			case !pinged.IsZero() && !c.heard.Load():
				if now.Sub(pinged) >= c.cfg.Timeout-pingEvery/2 {
					return
				}
			case c.cfg.Needed():
				pinged = now
				c.heard.Store(false)
				if c.pubsub.Ping(ctx) != nil {
					return
				}
			}
		}
	}
}

// catchUp sends one command a channel, so that a refusal costs only that one.
func (c *connection) catchUp(ctx context.Context) error {
	c.mu.Lock()
	changes := c.dirty
	c.dirty = map[string]bool{}
	for channel := range changes {
		_, changes[channel] = c.channels[channel]
	}
	c.mu.Unlock()
	for channel, wanted := range changes {
		plain, sharded := c.pubsub.Subscribe, c.pubsub.SSubscribe
		switch {
		case wanted:
			c.subscribed[channel] = true
		case c.subscribed[channel]:
			delete(c.subscribed, channel)
			plain, sharded = c.pubsub.Unsubscribe, c.pubsub.SUnsubscribe
		default:
			continue
		}
		// The plain one goes last: its confirmation then stands for both.
		isPlain, isSharded := c.cfg.Kinds(channel)
		if isSharded {
			if err := sharded(ctx, channel); err != nil {
				return err
			}
		}
		if isPlain {
			if err := plain(ctx, channel); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *connection) read(ctx context.Context) {
	for {
		received, err := c.pubsub.Receive(ctx)
		// A refused subscription is never confirmed, and its waiters poll.
		if refusal := redis.Error(nil); err != nil && !errors.As(err, &refusal) || ctx.Err() != nil {
			return
		}
		c.heard.Store(true)
		switch m := received.(type) {
		case *redis.Message:
			c.cfg.Message(m.Channel, m.Payload)
		case *redis.Subscription:
			if m.Kind == "subscribe" {
				c.mark(m.Channel, true)
			}
		}
	}
}
