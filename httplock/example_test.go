package httplock_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/httplock"
)

func ExampleMiddleware() {
	server, err := miniredis.Run()
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer rdb.Close()
	locks, err := leasehold.New(rdb)
	if err != nil {
		log.Panic(err)
	}
	defer locks.Close()

	locked := httplock.Middleware(locks, leasehold.Rule[*http.Request]{
		Name: "order",
		Key:  httplock.Query("order"),
		Busy: "This order is being refunded.",
		// The refund is finished even if the caller hangs up.
		Options: []leasehold.LockOption{leasehold.UntilUnlock()},
	})
	refund := locked(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "Refunded.")
	}))

	// Someone else has order 43.
	_, hold, err := locks.Mutex("order:43").Lock(context.Background())
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	for _, target := range []string{"/refund?order=42", "/refund?order=43", "/refund"} {
		w := httptest.NewRecorder()
		refund.ServeHTTP(w, httptest.NewRequest(http.MethodPost, target, nil))
		fmt.Print(w.Code, " ", w.Body)
	}
	// Output:
	// 200 Refunded.
	// 409 This order is being refunded.
	// 400 the query parameter "order" is missing or empty
}
