package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/httplock"
)

var (
	viaDo         = usage("Do", do)
	viaWrap       = usage("Wrap", wrap(0))
	viaHandler    = usage("Mutex in a handler", serve(lockByHand))
	viaMiddleware = usage("httplock.Middleware", serve(middleware))
)

// job is the argument of a wrapped function.
type job struct {
	name string
	work func(context.Context) error
}

func do(c *leasehold.Client, wait, lease time.Duration) locker {
	return func(ctx context.Context, name string, work func(context.Context) error) error {
		return refusal(c.Mutex(name).Do(ctx, wait, lease, work))
	}
}

// wrap lets limit calls in at once, or with 0 takes a mutex.
func wrap(limit int) use {
	return func(c *leasehold.Client, wait, lease time.Duration) locker {
		rule := leasehold.Rule[job]{Name: "job", Key: func(j job) (string, error) { return j.name, nil }, Wait: wait, Lease: lease, Limit: limit}
		wrapped := leasehold.Wrap(c, rule, func(ctx context.Context, j job) (struct{}, error) { return struct{}{}, j.work(ctx) })
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			_, err := wrapped(ctx, job{name, work})
			return refusal(err)
		}
	}
}

// guard puts a handler under the lock that the request's Host names.
type guard func(c *leasehold.Client, wait, lease time.Duration, next http.Handler) http.Handler

func middleware(c *leasehold.Client, wait, lease time.Duration, next http.Handler) http.Handler {
	return httplock.Middleware(c, leasehold.Rule[*http.Request]{
		Name: "job", Key: func(r *http.Request) (string, error) { return r.Host, nil }, Wait: wait, Lease: lease,
	})(next)
}

func lockByHand(c *leasehold.Client, wait, lease time.Duration, next http.Handler) http.Handler {
	lock := mutex()(c, wait, lease)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := lock(r.Context(), "job:"+r.Host, func(ctx context.Context) error {
			next.ServeHTTP(w, r.WithContext(ctx))
			return nil
		}); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}

type workKey struct{}

// serve calls the handler in process, since an HTTP server's cost would hide the guard's.
func serve(g guard) use {
	return func(c *leasehold.Client, wait, lease time.Duration) locker {
		handler := g(c, wait, lease, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			work := r.Context().Value(workKey{}).(func(context.Context) error)
			if err := work(r.Context()); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
			}
		}))
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			w := httptest.NewRecorder()
			handler.ServeHTTP(w, (&http.Request{Host: name}).WithContext(context.WithValue(ctx, workKey{}, work)))
			if w.Code != http.StatusOK {
				return fmt.Errorf("status %d: %s", w.Code, w.Body)
			}
			return nil
		}
	}
}
