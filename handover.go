package leasehold

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

const ticketPrefix = "leasehold1."

// A ticket is a hold on its way to another process. Text is kept as bytes,
// which JSON carries unchanged.
type ticket struct {
	Kind             Kind
	Size, Weight     int64
	Names            [][]byte
	Owners           []string
	Lease            time.Duration
	Renewed          bool
	UntilUnlock      bool
	MinHold, MaxHold time.Duration // What is left of them.
	Left             time.Duration // What was left of the lease, which tells how long the ticket has travelled.
	Label            []byte
	Token            int64
	Stray            bool // A first request of an owner may still be on its way.
}

var (
	errStaleTicket = fmt.Errorf("%w: the ticket has been used, or its lease has run out", ErrLost)
	errBadTicket   = fmt.Errorf("leasehold: %w", invalid("the ticket is malformed; pass the whole string that HandOver returned"))
)

// HandOver gives up the hold without freeing the lock, and returns a ticket with
// which [Client.Resume] takes it over, in any process. The hold's context ends,
// and its Unlock returns [ErrNotHeld].
//
// Nobody renews the lock in between. A renewed lease starts afresh here, unless
// [MaxHold] has passed, and a fixed one runs on. A hold that re-enters a lock, or is re-entered, cannot be
// handed over. On an error the hold is as it was.
func (h *Hold) HandOver(ctx context.Context) (string, error) {
	if err := h.Err(); err != nil {
		return "", err
	}
	lock, c, l := h.lock, h.lock.client, h.parts[0].lease
	c.mu.Lock()
	ttl, err := l.length, h.handable()
	keep := ttl
	if l.state == held && (!l.renewed || c.now() >= l.renewUntil) {
		ttl, keep = 0, l.restatement(c.now())
	}
	c.mu.Unlock()
	if err == nil {
		err = h.extend(ctx, h.allParts(), ttl, keep)
	}
	if err != nil {
		return "", lock.wrap(err)
	}
	t, err := h.surrender()
	if err != nil {
		return "", lock.wrap(err)
	}
	h.cancel(lock.wrap(fmt.Errorf("%w: it has been handed over", ErrNotHeld)))
	lock.emit(&h.ctx, Event{Type: EventReleased, Duration: c.now().Sub(h.since)})
	text, err := json.Marshal(t)
	return ticketPrefix + base64.RawURLEncoding.EncodeToString(text), err
}

// handable is called with Client.mu held.
func (h *Hold) handable() error {
	if h.children > 0 || slices.ContainsFunc(h.parts, func(p part) bool { return p.parent != nil }) {
		return invalid("the lock is re-entered; hand over the outermost hold, after releasing the inner ones")
	}
	return h.lock.client.store.Refuses(wire.Resume, string(h.lock.kind), false)
}

// surrender ends the hold in this process only.
func (h *Hold) surrender() (ticket, error) {
	lock, c, l := h.lock, h.lock.client, h.parts[0].lease
	var over losses
	defer over.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.now()
	if err := h.state(now, &over); err != nil {
		return ticket{}, err
	}
	if err := h.handable(); err != nil {
		return ticket{}, err
	}
	t := ticket{Kind: lock.kind, Size: lock.size, Weight: lock.weight, Lease: l.length, Renewed: l.renewed, UntilUnlock: lock.untilUnlock, Label: []byte(lock.label), Token: l.token}
	if l.keepUntil > now {
		t.MinHold = max(l.keepUntil.Sub(now), shortest)
	}
	if l.renewUntil != clock.Never {
		t.MaxHold, t.Left = max(l.renewUntil.Sub(now), shortest), l.expiry.Sub(now)
		t.Renewed = t.Renewed && now < l.renewUntil
	}
	h.released = true
	for i := range h.parts {
		l := h.parts[i].lease
		t.Names, t.Owners = append(t.Names, []byte(l.target.name)), append(t.Owners, l.ID)
		t.Stray = t.Stray || l.Stray()
		l.state, l.depth = released, 0
		c.watchdog.remove(l)
	}
	return t, nil
}

// Resume takes over the hold that [Hold.HandOver] gave up, with its lease,
// options and token, and returns as [Mutex.TryLock] does. Release it with
// [Hold.Unlock], or through its lock.
//
// A ticket resumes once. One that has been used or whose lease has run out is
// [ErrLost]; a malformed one is [ErrInvalid]. A Resume that fails otherwise may
// have used the ticket up, and then frees the lock.
func (c *Client) Resume(ctx context.Context, ticket string) (context.Context, *Hold, error) {
	t, ok := parseTicket(ticket)
	if !ok {
		return ctx, nil, errBadTicket
	}
	opts := []LockOption{MinHold(t.MinHold), MaxHold(t.MaxHold), Label(string(t.Label))}
	s := &spec{}
	s.init(c, t.Kind, t.Size, opts, t.names()...)
	s.err = cmp.Or(s.err, c.store.Refuses(wire.Resume, string(t.Kind), false))
	s.renewed, s.untilUnlock = t.Renewed, t.UntilUnlock
	a := acquisition{lock: lock{s, t.Weight}, ctx: ctx, way: &t, upkeep: whileContextLasts}
	return a.run(0, t.Lease)
}

// word implements way. It asks to replace the earlier owner of the name.
func (t *ticket) word(op *store.Op, p *part) {
	op.Verb, op.Other = wire.Resume, t.Owners[p.hold.index(p.target.name)]+"="+strconv.FormatInt(t.Token, 10)
	if !t.Renewed || t.MaxHold > 0 { // Under MaxHold it is for the watchdog to renew, if it still may.
		op.TTL = 0
	}
	if t.Stray {
		op.Flags |= wire.Bury
	}
	if t.MinHold > 0 {
		p.lease.keepUntil = p.hold.lock.client.now().Add(t.MinHold) // It holds even if the resume is undone.
	}
}

// granted implements way. MaxHold has run on while the ticket travelled.
func (t *ticket) granted(l *lease, reply store.Reply) {
	if t.MaxHold > 0 {
		l.renewUntil = reply.Sent.Add(t.MaxHold - max(cmp.Or(t.Left, t.Lease)-reply.Left, 0))
	}
}

// gone implements way.
func (*ticket) gone() error { return errStaleTicket }

func parseTicket(text string) (t ticket, ok bool) {
	text, ok = strings.CutPrefix(strings.TrimSpace(text), ticketPrefix)
	data, err := base64.RawURLEncoding.DecodeString(text)
	if !ok || err != nil || json.Unmarshal(data, &t) != nil {
		return t, false
	}
	names := t.names()
	shaped := t.Kind == KindMutex && t.Size == 1 && len(names) <= maxNames ||
		t.Kind == KindRWMutex && t.Size == wire.Writer && (t.Weight == 1 || t.Weight == wire.Writer) && len(names) == 1 ||
		t.Kind == KindSemaphore && t.Size <= maxSize && len(names) == 1
	return t, shaped && t.Lease > 0 && len(names) > 0 && len(names) == len(t.Owners) && slices.IsSorted(names) &&
		!slices.ContainsFunc(t.Owners, func(id string) bool { return !wire.IsOwner(id) })
}

func (t *ticket) names() []string {
	names := make([]string, len(t.Names))
	for i, name := range t.Names {
		names[i] = string(name)
	}
	return names
}
