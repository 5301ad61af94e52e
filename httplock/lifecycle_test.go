package httplock_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/leaseholdtest"
)

func TestAHangUpEndsTheHandlersContextUnlessUntilUnlock(t *testing.T) {
	for _, test := range []struct {
		rule rule
		want error
	}{
		{rule{}, context.Canceled},
		{rule{Options: []leasehold.LockOption{leasehold.UntilUnlock()}}, nil},
		{rule{Options: []leasehold.LockOption{leasehold.UntilUnlock()}, Lease: time.Second, Limit: 1}, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			c, r := leaseholdtest.New(t, leasehold.WithLease(3*time.Second)), test.rule
			r.Name, r.Key = byID.Name, byID.Key
			other := routed(leaseholdtest.Another(t, c), r, accept)
			caller, hangUp := context.WithCancel(t.Context())
			defer hangUp()

			first := get(caller, routed(c, r, func(w http.ResponseWriter, r *http.Request) {
				hangUp()
				time.Sleep(10 * time.Second)
				assert.Equal(t, test.want, r.Context().Err())
				assert.Equal(t, "42", r.PathValue("id"))
				assert.Equal(t, http.StatusConflict, get(t.Context(), other, "/orders/42").Code)
				accept(w, r)
			}), "/orders/42")
			require.Equal(t, http.StatusAccepted, first.Code)
			require.Equal(t, http.StatusAccepted, get(t.Context(), other, "/orders/42").Code)
		})
	}
}

func TestAHangUpEndsTheWaitUnderUntilUnlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, r := leaseholdtest.New(t), byID
		r.Wait, r.Options = time.Minute, []leasehold.LockOption{leasehold.UntilUnlock()}
		leaseholdtest.Busy(t, c.Mutex("order:42"))
		caller, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Equal(t, http.StatusServiceUnavailable, get(caller, routed(c, r, neverRun(t)), "/orders/42").Code)
	})
}

func TestLimitCapsEachKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, r, leave, codes := leaseholdtest.New(t), byID, make(chan struct{}), make(chan int)
		r.Limit = 2
		slow := routed(c, r, func(w http.ResponseWriter, r *http.Request) {
			<-leave
			accept(w, r)
		})
		for range r.Limit {
			go func() { codes <- get(t.Context(), slow, "/orders/42").Code }()
		}
		time.Sleep(time.Second)

		other := routed(leaseholdtest.Another(t, c), r, accept)
		refused := get(t.Context(), other, "/orders/42")
		assert.Equal(t, http.StatusConflict, refused.Code)
		assert.Equal(t, busy+"\n", refused.Body.String())
		assert.Equal(t, http.StatusAccepted, get(t.Context(), other, "/orders/43").Code)
		for range r.Limit {
			leave <- struct{}{}
			assert.Equal(t, http.StatusAccepted, <-codes)
			assert.Equal(t, http.StatusAccepted, get(t.Context(), other, "/orders/42").Code)
		}
	})
}

func TestANegativeLimitPanicsAtStartUp(t *testing.T) {
	c := leaseholdtest.New(t)
	defer func() {
		err, _ := recover().(error)
		require.ErrorIs(t, err, leasehold.ErrInvalid)
	}()
	routed(c, rule{Name: "order", Limit: -1}, accept)
}
