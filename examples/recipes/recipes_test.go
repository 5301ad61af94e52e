package recipes

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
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

func TestAChargeKeepsItsLockWhenTheCallerHangsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks := leaseholdtest.New(t)
		caller, hangUp := context.WithCancel(t.Context())
		defer hangUp()
		require.NoError(t, payOrder(caller, locks, "42", func(ctx context.Context) error {
			hangUp()
			time.Sleep(time.Minute)
			require.ErrorIs(t, payOrder(t.Context(), locks, "42", func(context.Context) error { return nil }), leasehold.ErrBusy)
			return ctx.Err()
		}))
	})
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

// A pipeListener accepts the connections that are put in it, so that it works in a bubble.
type pipeListener chan net.Conn

func (l pipeListener) Addr() net.Addr { return &net.UnixAddr{} }
func (l pipeListener) Close() error   { close(l); return nil }
func (l pipeListener) Accept() (net.Conn, error) {
	if conn, open := <-l; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func TestShutdownLeavesNoLockBehind(t *testing.T) {
	for takes, want := range map[time.Duration]error{5 * time.Second: nil, time.Hour: context.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			locks, started, ended := leaseholdtest.New(t), make(chan struct{}), make(chan error, 1)
			next := leaseholdtest.Another(t, locks)
			server := &http.Server{Handler: routes(locks, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				close(started)
				select {
				case <-time.After(takes):
				case <-r.Context().Done():
				}
				ended <- context.Cause(r.Context())
			}))}
			listener := make(pipeListener)
			go func() { _ = server.Serve(listener) }()
			caller, conn := net.Pipe()
			defer caller.Close()
			listener <- conn
			require.NoError(t, httptest.NewRequest(http.MethodPost, "/orders/42/pay", nil).Write(caller))
			go func() { _, _ = io.Copy(io.Discard, caller) }()
			receive(t, started)

			require.ErrorIs(t, shutDown(server, locks), want)
			require.Equal(t, want != nil, errors.Is(receive(t, ended), leasehold.ErrClosed))
			locked, err := next.Mutex("order:42").IsLocked(t.Context())
			require.NoError(t, err)
			require.False(t, locked)
		})
	}
}

func TestMigrationsNeverOverlap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks := leaseholdtest.New(t, leasehold.WithLease(3*time.Second))
		var inside, runs atomic.Int32
		var replicas sync.WaitGroup
		for range 3 {
			replicas.Go(func() {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				assert.NoError(t, migrateAtStart(ctx, locks, func(context.Context) error {
					assert.EqualValues(t, 1, inside.Add(1))
					defer inside.Add(-1)
					cancel() // The migration runs on regardless, for longer than its lease.
					time.Sleep(10 * time.Second)
					runs.Add(1)
					return nil
				}))
			})
		}
		replicas.Wait()
		require.EqualValues(t, 3, runs.Load())
	})
}

func TestEachTickRunsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks, runs, midnight := leaseholdtest.New(t), 0, time.Now()
		for hour := 1; hour <= 3; hour++ {
			for _, skew := range []time.Duration{-29 * time.Minute, -time.Second, 0, 29 * time.Minute} {
				time.Sleep(time.Until(midnight.Add(time.Duration(hour)*time.Hour + skew)))
				require.NoError(t, runHourly(t.Context(), locks, func(context.Context) error { runs++; return nil }))
				require.Equal(t, hour, runs)
			}
		}
	})
}

func TestAJobOutlastsItsSchedulersContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		err := runHourly(ctx, leaseholdtest.New(t), func(ctx context.Context) error {
			cancel()
			time.Sleep(time.Minute)
			require.NoError(t, ctx.Err())
			return leasehold.ErrBusy
		})
		require.ErrorIs(t, err, leasehold.ErrBusy, "the job's own error is not a skipped tick")
	})
}

// A slowCache has one value, and counts how often it is computed.
type slowCache struct{ fills atomic.Int32 }

func (c *slowCache) Get(context.Context, string) (string, bool) { return "page", c.fills.Load() > 0 }

func (c *slowCache) Fill(context.Context, string) (string, error) {
	time.Sleep(time.Second)
	c.fills.Add(1)
	return "page", nil
}

func TestAStampedeFillsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks, c := leaseholdtest.New(t), &slowCache{}
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() {
				value, err := cached(t.Context(), locks, c, "home")
				assert.NoError(t, err)
				assert.Equal(t, "page", value)
			})
		}
		callers.Wait()
		require.EqualValues(t, 1, c.fills.Load())
	})
}

func TestAnyFreePartitionIsTaken(t *testing.T) {
	locks := leaseholdtest.New(t)
	var worked []int
	work := func(_ context.Context, i int) error {
		worked = append(worked, i)
		return fmt.Errorf("an inner lock: %w", leasehold.ErrBusy)
	}
	require.ErrorContains(t, anyPartition(t.Context(), locks, 3, work), "an inner lock")
	require.Len(t, worked, 1)

	worked = nil
	leaseholdtest.Busy(t, locks.MultiMutex([]string{"partition:0", "partition:2"}))
	require.ErrorContains(t, anyPartition(t.Context(), locks, 3, work), "an inner lock")
	leaseholdtest.Busy(t, locks.Mutex("partition:1"))
	require.ErrorIs(t, anyPartition(t.Context(), locks, 3, work), leasehold.ErrBusy)
	require.Equal(t, []int{1}, worked)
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
