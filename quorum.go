package leasehold

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// NewQuorum returns a Client that holds each lock on a majority of three or more
// independent servers, as Redlock does. It offers [Mutex] and [MultiMutex], with
// no queue and no fencing tokens. It does no I/O.
//
// Every process must list the same servers. One that restarts without its data
// must stay away for longer than the longest lease.
func NewQuorum(rdbs []redis.UniversalClient, opts ...Option) (*Client, error) {
	if len(rdbs) < 3 {
		return nil, fmt.Errorf("leasehold: %w", invalid("a quorum of %d servers survives no failure; give it 3 or more, or use New", len(rdbs)))
	}
	c, err := newClient(rdbs, opts)
	if err != nil {
		return nil, err
	}
	if c.redisson {
		return nil, fmt.Errorf("leasehold: %w", invalid("Redisson's locks live on one server; use New with WithRedisson"))
	}
	for i, rdb := range rdbs {
		if j := slices.IndexFunc(rdbs[:i], func(other redis.UniversalClient) bool { return sameServer(rdb, other) }); j >= 0 {
			return nil, fmt.Errorf("leasehold: servers %d and %d: %w", j, i, errSameServer)
		}
	}
	return c, nil
}

var errSameServer = invalid("the quorum lists the same server twice; give it independent servers")

// sameServer catches what shows without I/O. Replies give away the rest.
func sameServer(a, b redis.UniversalClient) bool {
	if reflect.ValueOf(a).Comparable() && a == b {
		return true
	}
	x, okX := a.(*redis.Client)
	y, okY := b.(*redis.Client)
	// Every failover client has the same stand-in for an address.
	return okX && okY && x.Options().Addr == y.Options().Addr && x.Options().Addr != "FailoverClient"
}

func (c *Client) majority() int { return len(c.servers)/2 + 1 }

// tally returns a quorum's reply, and whether it is final. k.mu is held.
func (k *call) tally(graceOver bool) (reply, bool) {
	var (
		yes, no []reply
		failure error
		failed  int
		seen    []string
	)
	for i := range k.requests {
		r := &k.requests[i]
		if !r.finished {
			continue
		}
		err := r.reply.err
		if err == nil && r.identity != "" && slices.Contains(seen, r.identity) {
			err = errSameServer
		}
		if errors.Is(err, errSameServer) {
			k.client.warnSameServer.Do(func() { k.client.warn("the quorum survives fewer failures than its size suggests", err) })
		}
		switch {
		case err != nil:
			if failed++; failure == nil || !passing(err) {
				failure = err
			}
			continue
		case r.reply.code == codeOK:
			yes = append(yes, r.reply)
		default:
			no = append(no, r.reply)
		}
		seen = append(seen, r.identity)
	}

	majority := k.client.majority()
	spare := len(k.requests) - majority
	// Whether an owner still holds is known only from a majority. For the other
	// verbs a majority of answers will do, so a silent server delays nothing.
	decisive := k.verb == verbRenew || k.verb == verbDepth || k.verb == verbResume
	agreed, votes := commonest(yes)
	switch {
	case k.verb == verbInspect && votes >= majority:
		return agreed, true
	case k.verb != verbInspect && len(yes) >= majority:
		// The first number of a resume is the time left, where the least counts.
		r := slices.MinFunc(yes, func(x, y reply) int { return cmp.Compare(x.a, y.a) })
		r.sent = slices.MinFunc(yes, func(x, y reply) int { return cmp.Compare(x.sent, y.sent) }).sent
		return r, true
	case len(no) > spare:
		return refusal(no, majority), true
	case failed > spare || k.open == 0 && decisive:
		return reply{err: failure}, true
	case decisive || len(yes)+len(no) < majority:
		return reply{}, false
	case k.open > 0 && !graceOver:
		if k.grace == nil {
			// The rest could still turn the vote. They get longer if it is final.
			grace := k.client.timeout / 2
			if k.retried {
				grace = k.client.now().sub(k.sent) + 10*time.Millisecond
			}
			k.grace = time.AfterFunc(grace, func() {
				k.mu.Lock()
				k.decide(true)
			})
		}
		return reply{}, false
	case len(yes) > 0 && (k.verb == verbRelease || k.verb == verbForce || k.verb == verbInspect):
		return agreed, true
	}
	return refusal(no, majority), true
}

// refusal picks the reply that says most: a holder, and its latest expiry.
func refusal(no []reply, majority int) reply {
	best := no[0]
	for _, r := range no {
		if r.code > best.code || r.code == best.code && r.a > best.a {
			best = r
		}
	}
	_, votes := commonest(no)
	best.split = votes < majority
	return best
}

// commonest returns a reply whose holder most servers name, and their number.
func commonest(replies []reply) (best reply, most int) {
	for _, r := range replies {
		n := 0
		for _, other := range replies {
			if r.holder() != "" && other.holder() == r.holder() {
				n++
			}
		}
		if n >= most {
			best, most = r, n
		}
	}
	return best, most
}
