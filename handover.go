package leasehold

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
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
	MinHold, MaxHold time.Duration // what is left of them
	Label            []byte
	Token            int64
	Stray            bool // a first request of an owner may still be on its way
}

var (
	errStaleTicket = fmt.Errorf("%w: the ticket has been used, or its lease has run out", ErrLost)
	errBadTicket   = fmt.Errorf("leasehold: %w", invalid("the ticket is malformed; pass the whole string that HandOver returned"))
)

// HandOver gives up the hold without freeing the lock, and returns a ticket with
// which [Client.Resume] takes it over, in any process. The hold's context ends,
// and its Unlock returns [ErrNotHeld].
//
// Nobody renews the lock in between. A renewed lease starts afresh here, and a
// fixed one runs on. A hold that re-enters a lock, or is re-entered, cannot be
// handed over. On an error the hold is as it was.
func (h *Hold) HandOver(ctx context.Context) (string, error) {
	if err := h.Err(); err != nil {
		return "", err
	}
	cl, c, g := h.claim, h.claim.client, h.parts[0].grant
	c.mu.Lock()
	lease, err := g.lease, h.handable()
	if g.claimed && !g.renewed {
		lease = 0
	}
	c.mu.Unlock()
	if err == nil {
		err = h.extend(ctx, h.allParts(), lease, 0)
	}
	if err != nil {
		return "", cl.wrap(err)
	}
	t, err := h.surrender()
	if err != nil {
		return "", cl.wrap(err)
	}
	h.cancel(cl.wrap(fmt.Errorf("%w: it has been handed over", ErrNotHeld)))
	cl.emit(&h.ctx, EventReleased, c.now().sub(h.since), nil)
	text, err := json.Marshal(t)
	return ticketPrefix + base64.RawURLEncoding.EncodeToString(text), err
}

// handable is called with Client.mu held.
func (h *Hold) handable() error {
	if h.children > 0 || slices.ContainsFunc(h.parts, func(p part) bool { return p.parent != nil }) {
		return invalid("the lock is re-entered; hand over the outermost hold, after releasing the inner ones")
	}
	return nil
}

// surrender ends the hold in this process only.
func (h *Hold) surrender() (ticket, error) {
	cl, c, g := h.claim, h.claim.client, h.parts[0].grant
	var lost losses
	defer lost.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.now()
	if err := h.state(now, &lost); err != nil {
		return ticket{}, err
	}
	if err := h.handable(); err != nil {
		return ticket{}, err
	}
	t := ticket{Kind: cl.kind, Size: cl.size, Weight: cl.weight, Lease: g.lease, Renewed: g.renewed, Label: []byte(cl.label), Token: g.token}
	if g.keepUntil > now {
		t.MinHold = max(g.keepUntil.sub(now), shortest)
	}
	if g.renewUntil != never {
		t.MaxHold = max(g.renewUntil.sub(now), shortest)
	}
	h.released = true
	for i := range h.parts {
		g := h.parts[i].grant
		t.Names, t.Owners, g.depth = append(t.Names, []byte(g.target.name)), append(t.Owners, g.id), 0
		c.watchdog.remove(g)
		t.Stray = t.Stray || g.traced(func(t trace) bool { return t.stray || t.flying > 0 })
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
	if t.Renewed {
		opts = append(opts, Renewed())
	}
	l := &lock{}
	l.init(c, t.Kind, t.Size, opts, t.names()...)
	a := acquisition{claim: claim{l, t.Weight}, ctx: ctx, resumes: &t}
	return a.run(0, t.Lease)
}

// rewrite turns the take of a part into the replacement of its earlier owner.
func (t *ticket) rewrite(k *call, p *part) {
	k.verb, k.other = verbResume, t.Owners[p.hold.index(p.target.name)]+"="+strconv.FormatInt(t.Token, 10)
	if !t.Renewed {
		k.ttl = 0
	}
	if t.Stray {
		k.flags |= flagTombstone
	}
	if t.MinHold > 0 {
		p.grant.keepUntil = k.client.now().add(t.MinHold) // also if the resume is undone
	}
}

func parseTicket(text string) (t ticket, ok bool) {
	text, ok = strings.CutPrefix(strings.TrimSpace(text), ticketPrefix)
	data, err := base64.RawURLEncoding.DecodeString(text)
	if !ok || err != nil || json.Unmarshal(data, &t) != nil {
		return t, false
	}
	names := t.names()
	shaped := t.Kind == KindMutex && t.Size == 1 && len(names) <= maxNames ||
		t.Kind == KindRWMutex && t.Size == rwSize && (t.Weight == 1 || t.Weight == rwSize) && len(names) == 1 ||
		t.Kind == KindSemaphore && t.Size <= maxSize && len(names) == 1
	return t, shaped && t.Lease > 0 && len(names) > 0 && len(names) == len(t.Owners) && slices.IsSorted(names) &&
		!slices.ContainsFunc(t.Owners, func(id string) bool { return !ownerPattern.MatchString(id) })
}

func (t *ticket) names() []string {
	names := make([]string, len(t.Names))
	for i, name := range t.Names {
		names[i] = string(name)
	}
	return names
}
