package leasehold

import (
	"context"
	"errors"
	"sync"
	"time"
)

// An Observer is told what happens to a Client's locks. It must be safe for
// concurrent use.
//
// [EventRenewed], [EventLost] and the events about a server come from one background goroutine, so a slow
// Observer delays neither a renewal nor the end of a hold's context; if it falls
// far behind, EventRenewed is dropped. The other events come from the caller's
// goroutine. ctx is the caller's context or the hold's, and may have ended.
type Observer interface {
	Observe(ctx context.Context, e Event)
}

// An EventType says what happened. A call for a lock ends in exactly one of
// EventAcquired, EventBusy and EventFailed.
type EventType string

// The events.
const (
	EventWaited   EventType = "waited" // a call has begun to wait
	EventAcquired EventType = "acquired"
	EventBusy     EventType = "busy"
	EventFailed   EventType = "failed" // for any other reason, cancellation too
	EventRenewed  EventType = "renewed"
	EventLost     EventType = "lost"
	EventReleased EventType = "released" // also after a loss, and on hand-over

	// These two are about a server, so their Event has only a Duration: how much more
	// time the Client has seen pass in that state. They come about once a second.
	EventGrace     EventType = "grace"      // a new primary grants nothing yet
	EventNoReplica EventType = "no_replica" // a replica is away, so holds rest on short trust
)

// An Event is one thing that happened to a lock.
type Event struct {
	Type  EventType
	Kind  Kind
	Name  string
	Label string
	// Duration is how long the call took, for EventAcquired, EventBusy and
	// EventFailed; and how long the lock was held, for EventLost and EventReleased.
	Duration time.Duration
	// Waited is set on the outcome of a call that had an EventWaited.
	Waited bool
	Err    error
}

func eventFor(err error) EventType {
	switch {
	case err == nil:
		return EventAcquired
	case errors.Is(err, ErrBusy):
		return EventBusy
	}
	return EventFailed
}

// emit tells the Observers of an event on this lock.
func (s *spec) emit(ctx context.Context, e Event) {
	if s.kind != KindLatch && s.client.observers != nil {
		e.Kind, e.Name, e.Label = s.kind, s.name(), s.label
		s.client.emit(ctx, e)
	}
}

func (c *Client) emit(ctx context.Context, e Event) {
	for _, o := range c.observers {
		o.Observe(ctx, e)
	}
}

// spent tells the Observers of time that a server has spent in trouble.
func (c *Client) spent(grace, noReplica time.Duration) {
	for _, e := range []Event{{Type: EventGrace, Duration: grace}, {Type: EventNoReplica, Duration: noReplica}} {
		if e.Duration > 0 && c.observers != nil {
			c.reporter.post(false, func() { c.emit(c.session.Context, e) })
		}
	}
}

// A reporter runs users' code for the watchdog and the senders, which must
// never wait for it. Its goroutine lasts while there is something to report.
type reporter struct {
	mu      sync.Mutex
	backlog []func()
	running bool
}

func (r *reporter) post(essential bool, report func()) {
	const maxBacklog = 1 << 17
	r.mu.Lock()
	defer r.mu.Unlock()
	if essential || len(r.backlog) < maxBacklog {
		r.backlog = append(r.backlog, report)
	}
	if !r.running {
		r.running = true
		go r.run()
	}
}

func (r *reporter) run() {
	for {
		r.mu.Lock()
		reports := r.backlog
		r.backlog, r.running = nil, len(reports) > 0
		r.mu.Unlock()
		if len(reports) == 0 {
			return
		}
		for _, report := range reports {
			report()
		}
	}
}

func (r *reporter) idle() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.running
}
