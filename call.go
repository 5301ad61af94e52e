package leasehold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/sender"
)

// persistEvery is the pause between re-sends that nobody waits for.
const persistEvery = time.Second

// A call is one operation, sent to every server of the Client and re-sent until
// it is answered or its deadline passes. One server is a quorum of one.
type call struct {
	terms
	client   *Client
	key, id  string
	owner    *owner        // set if the call creates or ends it
	patience time.Duration // set on renewals; see sender.Traits
	grant    *grant        // set on the calls of an Unlock
	deadline instant       // for re-sends; if zero, the timeout
	persist  time.Duration // how long re-sends go on past that, until it has cleared
	hurry    time.Duration // set if a split vote will be repeated; see graceLeft
	sent     instant       // no server has the call before this
	// then receives the outcome, and must not block. If it is nil, ask does.
	then func(*call)
	bell

	mu       sync.Mutex // guards the rest, and the requests' replies
	requests []request
	one      [1]request
	open     int         // requests that are not finished
	decided  atomic.Bool // reply is final
	dropped  bool        // nobody wants it sent any more
	cause    error       // the latest failure
	grace    *time.Timer
	reply    reply
}

// A request is a call's dealings with one server. Until it is finished, it
// belongs to whoever is sending it.
type request struct {
	call     *call
	server   int
	sent     instant // of the latest transmission
	deadline instant
	tries    int
	doubt    bool   // an earlier transmission may have run
	known    bool   // the server may know the owner from an earlier call
	ran      bool   // an earlier transmission did
	variant  *terms // if they differ from the call's
	unheard  bool   // it needed no sending, as the server was never reached
	finished bool
	identity string
	reply    reply
}

// newCall prepares an operation on one name of a claim.
func newCall(v verb, cl claim, key, id string) *call {
	k, _ := cl.client.calls.Get().(*call)
	if k == nil {
		k = &call{bell: newBell()}
	}
	k.client, k.key, k.id = cl.client, key, id
	k.terms = terms{verb: v, kind: cl.kind, size: cl.size, weight: cl.weight}
	return k
}

// outcome returns the reply to a call that ask has returned, and ends its use.
func (k *call) outcome() reply {
	k.mu.Lock()
	r, reusable := k.reply, len(k.requests) == 1 && !k.dropped
	k.mu.Unlock()
	if reusable {
		c := k.client
		*k = call{bell: k.bell}
		c.calls.Put(k)
	} else {
		k.silence()
	}
	return r
}

// send starts the calls and returns at once.
func (c *Client) send(calls ...*call) {
	now := c.now()
	for _, k := range calls {
		k.sent, k.open, k.requests = now, len(c.servers), k.one[:]
		if len(c.servers) > 1 {
			k.requests = make([]request, len(c.servers))
		}
		for i := range k.requests {
			k.requests[i] = request{call: k, server: i, sent: now, deadline: cmp.Or(k.deadline, now.add(c.timeout))}
		}
	}
	batch := make([]*request, 0, 1)
	for i, s := range c.servers {
		batch = batch[:0]
		for _, k := range calls {
			if r := &k.requests[i]; k.owner == nil || k.owner.depart(r) {
				batch = append(batch, r)
			}
		}
		if len(batch) > 0 {
			if c.silences != nil {
				c.silences[i].asked(now)
			}
			s.Submit(batch...)
		}
	}
}

// ask sends the calls and returns when each has its outcome. If the deadline
// passes, ctx ends or stop is closed first, that is the outcome of the rest.
func (c *Client) ask(ctx context.Context, stop <-chan struct{}, deadline instant, calls ...*call) {
	for _, k := range calls {
		k.deadline = deadline
	}
	c.send(calls...)
	var err error
	for _, k := range calls {
		if err == nil {
			err = k.wait(ctx, stop, deadline)
		}
		if err != nil {
			k.drop(err)
		}
	}
}

// wait returns nil once the call has its outcome. The alarm stays set from one
// use of a call to the next, since setting it costs more than waking in vain.
func (k *call) wait(ctx context.Context, stop <-chan struct{}, deadline instant) error {
	for now := k.sent; !k.decided.Load(); now = k.client.now() {
		if now >= deadline {
			return errSilent
		}
		if k.alarmAt <= now || k.alarmAt > deadline {
			k.set(deadline, k.client.now())
		}
		select {
		case <-k.wake:
		case <-ctx.Done():
			return ended(ctx)
		case <-stop:
			return ErrClosed
		}
		if k.decided.Load() {
			break
		}
	}
	return nil
}

// inquire makes n calls that belong to no hold, and returns their replies. One
// whose vote is split is made again.
func (c *Client) inquire(ctx context.Context, n int, newCall func(i int) *call) []reply {
	replies, deadline := make([]reply, n), c.now().add(c.timeout)
	if err := c.usable(ctx); err != nil {
		return slices.Repeat([]reply{{err: err}}, n)
	}
	for votes := (recount{}); ; {
		var (
			calls []*call
			into  []*reply
		)
		for i := range replies {
			if votes.splits == 0 || replies[i].split {
				calls, into = append(calls, newCall(i)), append(into, &replies[i])
			}
		}
		c.ask(ctx, c.closed, deadline, calls...)
		split := false
		for i, k := range calls {
			// A recount that runs out of time leaves the answer before it.
			if r := k.outcome(); !into[i].split || !passing(r.err) {
				*into[i] = r
			}
			split = split || into[i].split
		}
		if !split || !votes.again(ctx, c, deadline) {
			return replies
		}
	}
}

var errSilent = &outage{cause: sender.ErrTimeout}

// drop gives err as the outcome of a call that has none yet.
func (k *call) drop(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.dropped = true
	if k.decided.Load() {
		return
	}
	if errors.Is(err, errSilent) && k.cause != nil {
		err = k.cause
	}
	k.reply = reply{err: err}
	k.decided.Store(true)
}

func (r *request) terms() *terms {
	if r.variant != nil {
		return r.variant
	}
	return &r.call.terms
}

// Traits implements sender.Op.
func (r *request) Traits() sender.Traits {
	k := r.call
	return sender.Traits{Key: k.key, Patience: k.patience, Ack: k.acked(), OneKey: k.verb == verbRenew}
}

// Wanted implements sender.Op. A release is worth sending even if its caller
// has stopped waiting.
func (r *request) Wanted(now time.Time) bool {
	k := r.call
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.client.at(now) < r.deadline && (!k.dropped || k.verb == verbRelease)
}

// Done implements sender.Op.
func (r *request) Done(a sender.Answer) {
	k := r.call
	r.identity = a.Server
	r.doubt = r.doubt || a.InDoubt
	if a.Err != nil {
		r.fail(unavailable(a.Err))
		return
	}
	reply := decode(a.Value)
	reply.sent, reply.twinned = r.sent, a.Replicated || r.doubt || r.ran
	if k.client.silences != nil && !passing(reply.err) {
		k.client.silences[r.server].answered()
	}
	repeated := len(k.requests) > 1 && k.flags&flagFirst != 0 && reply.code == codeOK && reply.b == 1
	switch {
	case errors.Is(reply.err, errNotALock) && (k.verb == verbRenew || k.verb == verbDepth || k.verb == verbRelease):
		reply.code, reply.err = codeGone, nil
	case repeated && !r.known && !r.ran && !r.doubt:
		// The owner was there before its first request: by way of another entry.
		reply.err = errSameServer
	case repeated && a.Server == "" && k.verb == verbTake:
		reply.code = codeGone // that, or a re-send; nothing tells which
	case reply.code == codeOK && a.Unacked != nil && k.acked():
		reply.err = unavailable(a.Unacked)
	}
	if k.verb == verbRelease && reply.code == codeGone && r.doubt {
		reply.code = codeOK // the earlier transmission did it
	}
	refused := reply.code == codeBusy && k.flags&flagQueue == 0 || reply.code == 0 && errors.Is(reply.err, ErrInvalid)
	r.ran = r.ran || !refused
	if reply.err != nil {
		r.fail(reply.err)
	} else {
		r.finish(reply)
	}
}

// cleared reports whether a majority is up and rid of the owner, so that what a
// release has missed keeps nobody out. k.mu is held.
func (k *call) cleared() bool {
	n := 0
	for i := range k.requests {
		if r := &k.requests[i]; r.finished && r.reply.err == nil && !r.unheard {
			n++
		}
	}
	return n >= k.client.majority()
}

// fail sends the request again if that can help, and finishes it if not.
func (r *request) fail(err error) {
	k, c := r.call, r.call.client
	k.mu.Lock()
	if k.cause == nil || !errors.Is(err, sender.ErrTimeout) {
		k.cause = err
	} else if len(k.requests) == 1 {
		err = k.cause // it says more than that time is up
	}
	wanted := !k.decided.Load() || k.verb == verbRelease
	if k.persist > 0 && !k.cleared() {
		r.deadline = max(r.deadline, min(k.sent.add(k.persist), c.now().add(persistEvery+c.timeout)))
	}
	k.mu.Unlock()

	pause := min(time.Duration(r.tries*r.tries)*5*time.Millisecond, 200*time.Millisecond)
	if c.now().sub(k.sent) > c.timeout { // nobody is waiting for this one
		pause, wanted = persistEvery, wanted && !c.isClosed()
	}
	r.tries++
	if !wanted || !passing(err) || errors.Is(err, sender.ErrUnacked) || c.now().add(pause) >= r.deadline ||
		k.verb == verbForce && r.doubt { // a second one could break a successor's lock
		r.finish(reply{err: err})
		return
	}
	time.AfterFunc(pause, func() {
		r.sent = c.now()
		c.servers[r.server].Submit(r)
	})
}

func (r *request) finish(outcome reply) {
	k := r.call
	if k.verb == verbRelease {
		defer k.client.active.Add(-1)
	} else if k.owner != nil {
		k.owner.arrive(r, outcome.err == nil)
	}
	k.mu.Lock()
	r.finished, r.reply = true, outcome
	k.open--
	k.decide(false)
}

// decide publishes the outcome if the replies so far settle it. It is called
// with k.mu held, and releases it.
func (k *call) decide(graceOver bool) {
	settled := false
	switch {
	case k.decided.Load():
	case len(k.requests) == 1:
		k.reply, settled = k.requests[0].reply, true
	default:
		k.reply, settled = k.tally(graceOver)
	}
	if settled {
		k.decided.Store(true)
	}
	then, wake := k.then, k.wake
	k.mu.Unlock()
	switch {
	case !settled:
	case then != nil:
		then(k)
	default:
		signal(wake)
	}
}

// errLate is the outcome of a grant that is over before its reply arrives.
func errLate(lease time.Duration) error {
	return &outage{cause: fmt.Errorf("the answer took longer than the lease of %v", lease)}
}
