package faultlink

import (
	"bytes"
	"slices"
	"sync"
)

// Match picks a request by its bytes: what one read from the client returned,
// which is a whole command or pipeline unless that is over 64 KiB. Calls are
// made one at a time, and must not use the Link.
type Match func(request []byte) bool

// Contains matches a request that holds every one of parts. With none it
// matches any request, a new connection's handshake included.
func Contains(parts ...string) Match {
	return func(request []byte) bool {
		return !slices.ContainsFunc(parts, func(part string) bool { return !bytes.Contains(request, []byte(part)) })
	}
}

// Rule is a fault that strikes once, at the next request that matches. A
// request sets off only the oldest Rule that it matches. Its reply is whatever
// the server sends next on that connection, which may be NOSCRIPT if the script
// has not run before.
type Rule struct {
	match    Match
	strikes  Direction
	drops    bool
	fired    chan struct{}
	answered chan struct{}
	released chan struct{}
	once     sync.Once
}

// DropRequest closes the connection in place of delivering the request.
func (l *Link) DropRequest(m Match) *Rule { return l.add(m, Requests, true) }

// DropReply delivers the request, and closes the connection in place of
// delivering its reply.
func (l *Link) DropReply(m Match) *Rule { return l.add(m, Replies, true) }

// HoldRequest keeps the request, and what follows it on its connection, until
// Release. The server then gets it even if the client has hung up.
func (l *Link) HoldRequest(m Match) *Rule { return l.add(m, Requests, false) }

// HoldReply delivers the request, and keeps its reply until Release.
func (l *Link) HoldReply(m Match) *Rule { return l.add(m, Replies, false) }

// Fired is closed once the request or the reply has been dropped or held.
func (r *Rule) Fired() <-chan struct{} { return r.fired }

// Answered is closed once the server has begun to reply to the request, and so
// has run it. It stays open for DropRequest.
func (r *Rule) Answered() <-chan struct{} { return r.answered }

// Release lets go what the Rule holds, or will hold. It may be called again.
func (r *Rule) Release() { r.once.Do(func() { close(r.released) }) }

func (l *Link) add(m Match, strikes Direction, drops bool) *Rule {
	r := &Rule{
		match: m, strikes: strikes, drops: drops,
		fired: make(chan struct{}), answered: make(chan struct{}), released: make(chan struct{}),
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rules = append(l.rules, r)
	return r
}

// take removes and returns the oldest Rule that matches, if any.
func (l *Link) take(request []byte) *Rule {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, r := range l.rules {
		if r.match(request) {
			l.rules = slices.Delete(l.rules, i, i+1)
			return r
		}
	}
	return nil
}
