package leasehold

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"
)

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
	looks := k.verb == verbPeek || k.verb == verbInspect
	agreed, votes := commonest(yes)
	rival, rivalVotes := commonest(no)
	unheard := len(k.requests) - len(yes) - len(no)
	switch {
	case looks && votes >= majority:
		return agreed, true
	case !looks && len(yes) >= majority:
		// The first number of a resume is the time left, where the least counts.
		r := slices.MinFunc(yes, func(x, y reply) int { return cmp.Compare(x.a, y.a) })
		r.sent = slices.MinFunc(yes, func(x, y reply) int { return cmp.Compare(x.sent, y.sent) }).sent
		return r, true
	case len(no) > spare && (k.verb != verbTake || rivalVotes >= majority):
		return refusal(no, rival), true
	case failed > spare || k.open == 0 && decisive:
		return reply{err: failure}, true
	case decisive || len(yes)+len(no) < majority:
		return reply{}, false
	case k.open > 0 && !graceOver:
		if k.grace == nil {
			k.grace = time.AfterFunc(k.graceLeft(), func() {
				k.mu.Lock()
				k.decide(true)
			})
		}
		return reply{}, false
	case len(yes) > 0 && k.verb != verbTake:
		agreed.split = looks
		if k.verb == verbPeek {
			agreed.texts = everyHolder(yes)
		}
		return agreed, true
	}
	r := refusal(no, rival)
	r.split = r.code == codeBusy
	r.unheld = r.split && rivalVotes+unheard < majority
	return r, true
}

// graceLeft is how long the servers that could still turn the vote are waited
// for: until each has been silent for half the timeout, unless the call is in a
// hurry. k.mu is held.
func (k *call) graceLeft() time.Duration {
	c, now := k.client, k.client.now()
	var grace time.Duration
	for i := range k.requests {
		if !k.requests[i].finished {
			grace = max(grace, c.timeout/2-c.silences[i].lasted(now))
		}
	}
	grace = max(min(grace, cmp.Or(k.hurry, grace)), now.sub(k.sent)+10*time.Millisecond)
	return min(grace, cmp.Or(k.deadline, now.add(c.timeout)).sub(now)/2)
}

// A silence is the time since a server was asked, with no answer to anything since.
type silence struct{ since atomic.Int64 }

func (s *silence) asked(now instant) { s.since.CompareAndSwap(0, int64(now)) }
func (s *silence) answered()         { s.since.Store(0) }

func (s *silence) lasted(now instant) time.Duration {
	return now.sub(cmp.Or(instant(s.since.Load()), now))
}

// A backoff counts split votes. The servers then mostly show rivals that are
// about to give the lock back, or what a release or a refused attempt has yet to
// remove. None of those wakes anybody.
type backoff int

func (b backoff) span() time.Duration { return time.Millisecond << b }

// pause counts one more, and returns how long to leave before the next vote.
func (b *backoff) pause() time.Duration {
	*b = min(*b+1, 10)
	return rand.N(b.span())
}

// A recount repeats a split vote within one attempt.
type recount struct {
	until  instant
	splits backoff
}

// again pauses and returns true, until half the time to the deadline is used up.
func (r *recount) again(ctx context.Context, c *Client, deadline instant) bool {
	now := c.now()
	if r.splits == 0 {
		r.until = now.add(deadline.sub(now) / 2)
	}
	if now >= r.until {
		return false
	}
	select {
	case <-time.After(min(r.splits.pause(), r.until.sub(now))):
	case <-ctx.Done(): // which the next request reports
	case <-c.closed:
	}
	return true
}

// refusal picks the reply with the latest expiry, and has it name the rival's holder.
func refusal(no []reply, rival reply) reply {
	best := no[0]
	for _, r := range no {
		if r.code > best.code || r.code == best.code && r.a > best.a {
			best = r
		}
	}
	best.texts = rival.texts
	return best
}

// everyHolder joins the texts of peeks: the shape, then each holder once.
func everyHolder(peeks []reply) []string {
	texts := []string{peeks[0].texts[0]}
	for _, r := range peeks {
		if !slices.Contains(texts, r.holder()) {
			texts = append(texts, r.holder())
		}
	}
	return texts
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
