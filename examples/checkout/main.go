// Checkout has several replicas of a shop sell limited stock over HTTP, once
// without a lock and once with it, and prints what each run sold.
//
// The replicas are servers in this process, each with a Client of its own. The
// stock is in the Redis at REDIS_URL, or else in an embedded one.
package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
)

const (
	replicas = 4
	buyers   = 40
	stock    = 10
)

// A shop is one replica.
type shop struct {
	env   *demo.Env
	locks *leasehold.Client
}

// sell reads the stock, takes the payment and writes the stock. Two that overlap
// sell the same item.
func (s shop) sell(w http.ResponseWriter, r *http.Request) {
	ctx, key := r.Context(), stockKey(s.env)
	left, err := s.env.Redis.Get(ctx, key).Int()
	if err == nil && left == 0 {
		http.Error(w, "sold out", http.StatusGone)
		return
	}
	if err == nil {
		err = demo.Work(ctx, 50*time.Millisecond)
	}
	if err == nil {
		err = s.env.Redis.Set(ctx, key, left-1, demo.DataTTL).Err()
	}
	if err != nil {
		http.Error(w, "the sale failed", http.StatusInternalServerError)
	}
}

// sellLocked is sell, for one buyer at a time across all the replicas.
func (s shop) sellLocked(w http.ResponseWriter, r *http.Request) {
	// UntilUnlock keeps the lock if the buyer hangs up in the middle of the sale.
	mu := s.locks.Mutex("stock:teapot", leasehold.UntilUnlock())
	ctx, hold, err := mu.TryLock(r.Context(), 30*time.Second, leasehold.AutoRenew)
	if err != nil {
		http.Error(w, "try again", http.StatusServiceUnavailable)
		return
	}
	defer mu.Unlock(hold)
	s.sell(w, r.WithContext(ctx)) // ctx ends if the lock is lost
}

func main() { demo.Main(run) }

func run(ctx context.Context, env *demo.Env) error {
	var urls []string
	for range replicas {
		locks, err := env.NewClient()
		if err != nil {
			return err
		}
		defer locks.Close()
		s, mux := shop{env, locks}, http.NewServeMux()
		mux.HandleFunc("POST /without", s.sell)
		mux.HandleFunc("POST /with", s.sellLocked)
		server := httptest.NewServer(mux)
		defer server.Close()
		urls = append(urls, server.URL)
	}

	fmt.Printf("%d buyers, %d replicas, %d teapots\n", buyers, replicas, stock)
	for _, mode := range []string{"without", "with"} {
		if err := sale(ctx, env, urls, mode); err != nil {
			return err
		}
	}
	return nil
}

// sale restocks, and sends every buyer at once.
func sale(ctx context.Context, env *demo.Env, urls []string, mode string) error {
	if err := env.Redis.Set(ctx, stockKey(env), stock, demo.DataTTL).Err(); err != nil {
		return err
	}
	var sold, turnedAway atomic.Int64
	err := demo.Together(buyers, func(i int) error {
		resp, err := http.Post(urls[i%replicas]+"/"+mode, "", nil)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		switch resp.StatusCode {
		case http.StatusOK:
			sold.Add(1)
		case http.StatusGone:
			turnedAway.Add(1)
		default:
			return fmt.Errorf("buyer %d got %s", i, resp.Status)
		}
		return nil
	})
	if err != nil {
		return err
	}
	left, err := env.Redis.GetDel(ctx, stockKey(env)).Int()
	if err != nil {
		return err
	}
	fmt.Printf("%s the lock: %d sold, %d turned away, and the stock says %d\n", mode, sold.Load(), turnedAway.Load(), left)
	return nil
}

func stockKey(env *demo.Env) string { return env.Prefix + "stock:teapot" }
