package httplock

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"

	"github.com/leasehold/leasehold"
)

// A Refusal is why a request did not reach the handler.
type Refusal struct {
	// Status is one of:
	//   - 400: the request has no key.
	//   - 409: the lock is busy. The Retry-After header is set already.
	//   - 500: the lock's name is in use for something else in Redis.
	//   - 503: Redis is unavailable, the Client is closed, or the request ended.
	Status int
	// Message is fit for the caller to see. With 409 it is the rule's Busy.
	Message string
	// Err is the cause. It may name servers and locks, so it is for logs only.
	Err error
}

// Refuse is the default answer to a [Refusal]: its status, and its message as
// plain text. It logs the cause of a 500 or 503 to [slog.Default], unless the
// caller has gone.
func Refuse(w http.ResponseWriter, r *http.Request, refusal Refusal) {
	if refusal.Status >= http.StatusInternalServerError && !errors.Is(refusal.Err, context.Canceled) {
		slog.ErrorContext(r.Context(), "httplock: request refused", "status", refusal.Status, "error", refusal.Err)
	}
	http.Error(w, refusal.Message, refusal.Status)
}

// noKey repeats only this package's own words: any other Key's error may hold
// what the caller must not see.
func noKey(err error) Refusal {
	message := "the request has no usable key"
	var missing missingError
	if errors.As(err, &missing) {
		message = missing.Error()
	}
	return Refusal{http.StatusBadRequest, message, err}
}

func noLock(ctx context.Context, err error, busy string) Refusal {
	status := http.StatusServiceUnavailable
	switch {
	case errors.Is(err, ctx.Err()): // its cause may be any other lock's error
	case errors.Is(err, leasehold.ErrBusy):
		return Refusal{http.StatusConflict, cmp.Or(busy, "another request is in progress"), err}
	case errors.Is(err, leasehold.ErrInvalid):
		status = http.StatusInternalServerError
	}
	return Refusal{status, http.StatusText(status), err}
}
