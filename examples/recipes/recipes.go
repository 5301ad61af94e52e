// Package recipes is the code of docs/recipes.md.
package recipes

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/httplock"
)

func routes(locks *leasehold.Client, pay http.Handler, opts ...httplock.Option) http.Handler {
	perOrder := httplock.Middleware(locks, leasehold.Rule[*http.Request]{
		Name: "order",
		Key:  httplock.PathValue("id"),
		Busy: "This order is being paid for.",
	}, opts...)
	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}/pay", perOrder(pay))
	return mux
}

var asJSON = httplock.OnRefusal(func(w http.ResponseWriter, r *http.Request, refusal httplock.Refusal) {
	slog.InfoContext(r.Context(), "refused", "error", refusal.Err)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refusal.Status)
	_ = json.NewEncoder(w).Encode(map[string]string{"error": refusal.Message})
})

// These stand for what protoc generates.
type (
	// A PayRequest asks to pay for an order.
	PayRequest struct{ OrderID string }
	// A PayReply confirms a payment.
	PayReply struct{ Receipt string }
	// A PaymentsServer is a gRPC service.
	PaymentsServer interface {
		Pay(context.Context, *PayRequest) (*PayReply, error)
	}
)

type lockedPayments struct {
	PaymentsServer
	pay func(context.Context, *PayRequest) (*PayReply, error)
}

func withLocks(locks *leasehold.Client, s PaymentsServer) PaymentsServer {
	return lockedPayments{s, leasehold.Wrap(locks, leasehold.Rule[*PayRequest]{
		Name: "order",
		Key:  func(req *PayRequest) (string, error) { return req.OrderID, nil },
		Busy: "This order is being paid for.",
	}, s.Pay)}
}

func (s lockedPayments) Pay(ctx context.Context, req *PayRequest) (*PayReply, error) {
	return s.pay(ctx, req)
}

func inTransaction(ctx context.Context, mu *leasehold.Mutex, db *sql.DB, work func(context.Context, *sql.Tx) error) error {
	return mu.Do(ctx, 2*time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if err := work(ctx, tx); err != nil {
			return err
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		return tx.Commit()
	})
}

func runNightly(ctx context.Context, locks *leasehold.Client, job func(context.Context) error) error {
	mu := locks.Mutex("job:nightly", leasehold.MinHold(10*time.Minute))
	ctx, hold, err := mu.TryLock(ctx, 0, leasehold.AutoRenew)
	if errors.Is(err, leasehold.ErrBusy) {
		return nil // another replica has tonight's run
	}
	if err != nil {
		return err
	}
	defer mu.Unlock(hold)
	return job(ctx)
}

func campaign(ctx context.Context, locks *leasehold.Client, lead func(context.Context) error) error {
	mu := locks.Mutex("leader", leasehold.Renewed())
	for {
		err := mu.Do(ctx, leasehold.Forever, 10*time.Second, lead)
		if errors.Is(err, leasehold.ErrClosed) || errors.Is(err, leasehold.ErrInvalid) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Second):
			slog.WarnContext(ctx, "standing for leader again", "error", err)
		}
	}
}

type order struct {
	Customer string
	Items    map[string]int
}

func once(locks *leasehold.Client, place func(context.Context, order) (string, error)) func(context.Context, order) (string, error) {
	return leasehold.Wrap(locks, leasehold.Rule[order]{
		Name:    "submit",
		Key:     leasehold.ValueKey[order](),
		Busy:    "You have just placed this order.",
		Options: []leasehold.LockOption{leasehold.MinHold(30 * time.Second)},
	}, place)
}
