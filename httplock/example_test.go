package httplock_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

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
		Name:    "refund",
		Key:     httplock.Query("order"),
		Busy:    "This order has just been refunded.",
		Options: []leasehold.LockOption{leasehold.MinHold(time.Minute)},
	})
	refund := locked(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "Refunded.")
	}))

	for _, target := range []string{"/refund?order=42", "/refund?order=42", "/refund"} {
		w := httptest.NewRecorder()
		refund.ServeHTTP(w, httptest.NewRequest(http.MethodPost, target, nil))
		fmt.Print(w.Code, " ", w.Body)
	}
	// Output:
	// 200 Refunded.
	// 409 This order has just been refunded.
	// 400 the query parameter "order" is missing or empty
}
