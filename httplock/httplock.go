// Package httplock runs HTTP handlers under a lock, on any net/http router.
//
//	locked := httplock.Middleware(locks, leasehold.Rule[*http.Request]{
//		Name: "order",
//		Key:  httplock.PathValue("id"),
//		Busy: "This order is being paid for.",
//	})
//	mux.Handle("POST /orders/{id}/pay", locked(pay))
package httplock

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/leasehold/leasehold"
)

// An Option configures [Middleware].
type Option func(*guard)

// OnRefusal has respond answer the requests that do not reach the handler, in
// place of [Refuse].
func OnRefusal(respond func(http.ResponseWriter, *http.Request, Refusal)) Option {
	return func(g *guard) { g.respond = respond }
}

// Middleware runs a handler as [leasehold.Mutex.Do] does, under the lock that r
// picks for the request. A request that does not get the lock is answered with a
// [Refusal].
//
// The handler gets the ResponseWriter as it came, and the response is the
// handler's alone. The request's context is the hold's: it re-enters the lock,
// and ends if the lock is lost, which the handler should answer as a failure. A
// goroutine that outlives the request needs [leasehold.WithoutHolds].
//
// Middleware panics, with an error that matches [leasehold.ErrInvalid], if an
// argument or the handler is nil, or if no request could succeed under r.
func Middleware(c *leasehold.Client, r leasehold.Rule[*http.Request], opts ...Option) func(http.Handler) http.Handler {
	// Wrap is the one judge of a rule, and panics on a bad one.
	leasehold.Wrap(c, r, func(context.Context, *http.Request) (struct{}, error) { return struct{}{}, nil })
	r.Options = slices.Clone(r.Options)

	shared := guard{client: c, rule: r, respond: Refuse}
	for _, opt := range opts {
		insist(opt != nil, "an Option is nil; remove it")
		opt(&shared)
	}
	insist(shared.respond != nil, "the function given to OnRefusal is nil; pass one, or remove the option")

	return func(next http.Handler) http.Handler {
		fn, isFunc := next.(http.HandlerFunc)
		insist(next != nil && (!isFunc || fn != nil), "the handler is nil; pass the one to guard")
		g := shared
		g.next = next
		return &g
	}
}

// insist panics over a mistake in a declaration, so that it shows at start-up.
func insist(ok bool, problem string) {
	if !ok {
		panic(fmt.Errorf("httplock: %w: %s", leasehold.ErrInvalid, problem))
	}
}

// A guard is one handler under one rule.
type guard struct {
	client  *leasehold.Client
	rule    leasehold.Rule[*http.Request]
	respond func(http.ResponseWriter, *http.Request, Refusal)
	next    http.Handler
}

func (g *guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name, err := g.rule.LockName(r)
	if err != nil {
		g.respond(w, r, noKey(err))
		return
	}
	ran := false
	err = g.do(r.Context(), name, func(ctx context.Context) error {
		ran = true
		held := r.WithContext(ctx)
		defer passBack(held, r)
		g.next.ServeHTTP(w, held)
		return nil
	})
	if ran {
		return // Do has logged a lost lock
	}
	refusal := noLock(r.Context(), err, g.rule.Busy)
	if refusal.Status == http.StatusConflict {
		w.Header().Set("Retry-After", "1")
	}
	g.respond(w, r, refusal)
}

func (g *guard) do(ctx context.Context, name string, fn func(context.Context) error) error {
	if g.rule.Limit > 0 {
		return g.client.Semaphore(name, g.rule.Limit, g.rule.Options...).Do(ctx, 1, g.rule.Wait, g.rule.Lease, fn)
	}
	return g.client.Mutex(name, g.rule.Options...).Do(ctx, g.rule.Wait, g.rule.Lease, fn)
}

// passBack copies what callers expect a handler to have left in their request:
// the route that an inner ServeMux matched, and the form whose temporary files
// the server removes. It writes only what has changed.
func passBack(held, r *http.Request) {
	if held.Pattern != r.Pattern {
		r.Pattern = held.Pattern
	}
	if held.MultipartForm != r.MultipartForm {
		r.MultipartForm = held.MultipartForm
	}
}
