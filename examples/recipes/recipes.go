// Package recipes is the code of docs/recipes.md and docs/locks.md.
package recipes

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/httplock"
)

func payOrder(ctx context.Context, locks *leasehold.Client, id string, charge func(context.Context) error) error {
	mu := locks.Mutex("order:"+id, leasehold.UntilUnlock())
	ctx, hold, err := mu.TryLock(ctx, 2*time.Second, leasehold.AutoRenew)
	if err != nil {
		return err // It matches ErrBusy if someone else has the lock.
	}
	defer mu.Unlock(hold)
	return charge(ctx)
}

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

func shutDown(server *http.Server, locks *leasehold.Client) error {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(ctx), locks.Shutdown(ctx))
}

func migrateAtStart(ctx context.Context, locks *leasehold.Client, migrate func(context.Context) error) error {
	return locks.Mutex("migrations").Do(ctx, 10*time.Minute, leasehold.AutoRenew, migrate)
}

func runHourly(ctx context.Context, locks *leasehold.Client, job func(context.Context) error) error {
	tick := time.Now().Round(time.Hour).UTC().Format(time.RFC3339)
	mu := locks.Mutex("report:"+tick, leasehold.UntilUnlock(), leasehold.MinHold(time.Hour))
	ctx, hold, err := mu.TryLock(ctx, 0, leasehold.AutoRenew)
	if errors.Is(err, leasehold.ErrBusy) {
		return nil // Another replica has this tick.
	} else if err != nil {
		return err
	}
	defer mu.Unlock(hold)
	return job(ctx)
}

// A cache is shared by the replicas. Fill computes a value, stores it and returns it.
type cache interface {
	Get(ctx context.Context, key string) (value string, found bool)
	Fill(ctx context.Context, key string) (string, error)
}

func cached(ctx context.Context, locks *leasehold.Client, c cache, key string) (string, error) {
	if value, found := c.Get(ctx, key); found {
		return value, nil
	}
	ctx, hold, err := locks.Mutex("fill:"+key, leasehold.UntilUnlock()).TryLock(ctx, 10*time.Second, leasehold.AutoRenew)
	if err != nil {
		return "", err
	}
	defer hold.Unlock()
	if value, found := c.Get(ctx, key); found {
		return value, nil // An earlier holder has filled it.
	}
	return c.Fill(ctx, key)
}

func anyPartition(ctx context.Context, locks *leasehold.Client, n int, work func(context.Context, int) error) error {
	for _, i := range rand.Perm(n) {
		ran := false
		err := locks.Mutex(fmt.Sprint("partition:", i)).Do(ctx, 0, leasehold.AutoRenew, func(ctx context.Context) error {
			ran = true
			return work(ctx, i)
		})
		if ran || !errors.Is(err, leasehold.ErrBusy) {
			return err
		}
	}
	return leasehold.ErrBusy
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
