package recipes

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/leaseholdtest"
)

func receive[T any](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(20 * time.Second):
		require.FailNow(t, "nothing came")
	}
	return v
}

func TestHandler(t *testing.T) {
	locks := leaseholdtest.New(t)
	h := routes(locks, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) }), asJSON)
	post := func() *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/orders/42/pay", nil))
		return w
	}
	require.Equal(t, http.StatusCreated, post().Code)

	leaseholdtest.Busy(t, locks.Mutex("order:42"))
	refused := post()
	require.Equal(t, http.StatusConflict, refused.Code)
	require.JSONEq(t, `{"error": "This order is being paid for."}`, refused.Body.String())
}

type payments struct{}

func (payments) Pay(_ context.Context, req *PayRequest) (*PayReply, error) {
	return &PayReply{Receipt: "receipt " + req.OrderID}, nil
}

func TestPayWhileBusy(t *testing.T) {
	locks := leaseholdtest.New(t)
	server := withLocks(locks, payments{})

	release := leaseholdtest.Busy(t, locks.Mutex("order:42"))
	_, err := server.Pay(t.Context(), &PayRequest{OrderID: "42"})
	require.ErrorIs(t, err, leasehold.ErrBusy)

	release()
	reply, err := server.Pay(t.Context(), &PayRequest{OrderID: "42"})
	require.NoError(t, err)
	require.Equal(t, "receipt 42", reply.Receipt)
}

// A txDriver is a database that only reports how its transactions end.
type txDriver struct {
	driver.Conn
	ended func(how string)
}

func (d txDriver) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (d txDriver) Driver() driver.Driver                        { return nil }
func (d txDriver) Close() error                                 { return nil }
func (d txDriver) Begin() (driver.Tx, error)                    { return d, nil }
func (d txDriver) Commit() error                                { d.ended("commit"); return nil }
func (d txDriver) Rollback() error                              { d.ended("rollback"); return nil }

func TestTransaction(t *testing.T) {
	t.Parallel()
	locks, ends := leaseholdtest.New(t), make(chan string, 2)
	mu := locks.Mutex("account:7")
	db := sql.OpenDB(txDriver{ended: func(how string) {
		if locked, _ := mu.IsLocked(t.Context()); locked {
			how += " under the lock"
		}
		ends <- how
	}})
	defer db.Close()

	require.NoError(t, inTransaction(t.Context(), mu, db, func(context.Context, *sql.Tx) error { return nil }))
	require.Equal(t, "commit under the lock", receive(t, ends))

	err := inTransaction(t.Context(), mu, db, func(ctx context.Context, _ *sql.Tx) error {
		leaseholdtest.Lose(t, locks, "account:7")
		receive(t, ctx.Done())
		return nil
	})
	require.ErrorIs(t, err, leasehold.ErrLost)
	require.Equal(t, "rollback", receive(t, ends))
}

func TestSingletonJob(t *testing.T) {
	locks, runs := leaseholdtest.New(t), 0
	for range 3 {
		require.NoError(t, runNightly(t.Context(), locks, func(context.Context) error { runs++; return nil }))
	}
	require.Equal(t, 1, runs)
}

func TestLeaderElection(t *testing.T) {
	t.Parallel()
	type term struct {
		ctx     context.Context
		replica int
	}
	locks, terms, ended := leaseholdtest.New(t), make(chan term, 4), make(chan error, 2)
	var stops []context.CancelFunc
	for replica := range 2 {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		stops = append(stops, stop)
		go func() {
			ended <- campaign(ctx, locks, func(ctx context.Context) error {
				terms <- term{ctx, replica}
				<-ctx.Done()
				return context.Cause(ctx)
			})
		}()
	}

	first := receive(t, terms)
	stops[first.replica]()
	require.ErrorIs(t, receive(t, ended), context.Canceled)
	second := receive(t, terms)
	require.NotEqual(t, first.replica, second.replica)

	leaseholdtest.Lose(t, locks, "leader")
	receive(t, terms)
	require.ErrorIs(t, context.Cause(second.ctx), leasehold.ErrLost)

	require.NoError(t, locks.Close())
	require.ErrorIs(t, receive(t, ended), leasehold.ErrClosed)
}

func TestDoubleSubmit(t *testing.T) {
	declined := errors.New("declined")
	place := once(leaseholdtest.New(t), func(_ context.Context, o order) (string, error) {
		if o.Customer == "bob" {
			return "", declined
		}
		return "placed", nil
	})
	for _, submit := range []struct {
		customer string
		want     error
	}{{"ada", nil}, {"ada", leasehold.ErrBusy}, {"bob", declined}, {"bob", leasehold.ErrBusy}} {
		_, err := place(t.Context(), order{submit.customer, map[string]int{"tea": 2, "cup": 1}})
		require.ErrorIs(t, err, submit.want)
	}
}
