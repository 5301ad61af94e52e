package leasehold

import (
	"slices"
	"strconv"
	"sync"
)

// An owner is one id in Redis. It keeps track of where its first request may
// have got to, so that its release undoes exactly that.
type owner struct {
	id     string
	mu     sync.Mutex // guards traces
	traces []trace    // by server
	one    [1]trace
}

// A trace is what an owner may have left on one server.
type trace struct {
	flying  int32    // first requests that are not finished
	present bool     // the server may know the owner
	heard   bool     // it has answered a first request
	stray   bool     // a first request went unanswered, and may still arrive
	parked  *request // the release, held back so as not to overtake it
}

func (c *Client) newID() string {
	return string(strconv.AppendUint(append(make([]byte, 0, 64), c.idStem...), c.owners.Add(1), 10))
}

func (o *owner) init(c *Client) {
	o.id, o.traces = c.newID(), o.one[:]
	if len(c.servers) > 1 {
		o.traces = make([]trace, len(c.servers))
	}
}

// traced reports whether f holds for any server.
func (o *owner) traced(f func(trace) bool) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.ContainsFunc(o.traces, f)
}

// depart notes a request that creates or ends the owner, and reports whether it
// is to be sent now.
func (o *owner) depart(r *request) bool {
	o.mu.Lock()
	t := &o.traces[r.server]
	if r.call.verb != verbRelease {
		r.known = t.present || t.flying > 0
		t.flying++
		o.mu.Unlock()
		return true
	}
	r.call.client.active.Add(1)
	if t.flying > 0 {
		t.parked = r
	}
	seen := *t
	o.mu.Unlock()
	switch {
	case seen.flying > 0:
	case !seen.present:
		r.unheard = !seen.heard
		r.finish(reply{code: codeGone})
	default:
		if seen.stray {
			variant := r.call.terms
			variant.flags |= flagTombstone
			r.variant = &variant
		}
		return true
	}
	return false
}

// arrive notes what a finished first request has left, and lets the release go.
func (o *owner) arrive(r *request, heard bool) {
	o.mu.Lock()
	t := &o.traces[r.server]
	t.flying--
	t.present = t.present || r.ran || r.doubt
	t.heard = t.heard || heard
	t.stray = t.stray || r.doubt
	release := t.parked
	t.parked = nil
	o.mu.Unlock()
	if release == nil {
		return
	}
	c := r.call.client
	release.deadline = c.now().add(c.timeout)
	if o.depart(release) {
		c.servers[release.server].Submit(release)
	}
	c.active.Add(-1) // depart has counted it again
}
