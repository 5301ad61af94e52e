// Rwmutex shows readers sharing a price list, a writer waiting for them, and a
// later reader waiting behind the writer, so that the writer does not starve.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
)

// A priceList is one price in Redis, and its lock.
type priceList struct {
	env *demo.Env
	rw  *leasehold.RWMutex
}

// read prints the price, and keeps the read lock until leave is closed.
func (p priceList) read(ctx context.Context, who string, leave <-chan struct{}) error {
	ctx, hold, err := p.rw.RLock(ctx)
	if err != nil {
		return err
	}
	defer p.rw.RUnlock(hold)
	price, err := p.env.Redis.Get(ctx, p.env.Prefix+"price").Int()
	if err != nil {
		return err
	}
	fmt.Printf("%s sees the price %d\n", who, price)
	<-leave
	return nil
}

func (p priceList) write(ctx context.Context, price int) error {
	return p.rw.Do(ctx, leasehold.Forever, leasehold.AutoRenew, func(ctx context.Context) error {
		fmt.Printf("the writer sets the price to %d\n", price)
		return p.env.Redis.Set(ctx, p.env.Prefix+"price", price, demo.DataTTL).Err()
	})
}

func main() { demo.Main(run) }

func run(ctx context.Context, env *demo.Env) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	prices := priceList{env, env.Locks.RWMutex("prices", leasehold.UntilUnlock())}
	if err := prices.write(ctx, 10); err != nil {
		return err
	}

	leave := make(chan struct{})
	arrivals := []func() error{
		func() error { return prices.read(ctx, "an early reader", leave) },
		func() error { return prices.read(ctx, "an early reader", leave) },
		func() error { return prices.write(ctx, 12) },
		func() error { return prices.read(ctx, "the late reader", leave) },
	}
	var (
		info leasehold.LockInfo
		err  error
	)
	results := make(chan error, len(arrivals))
	for i, arrive := range arrivals {
		go func() { results <- arrive() }()
		// Each is inside or in the queue before the next arrives.
		for err == nil && len(info.Holders)+len(info.Waiters) <= i {
			time.Sleep(10 * time.Millisecond)
			info, err = env.Locks.Inspect(ctx, "prices")
		}
	}
	if err == nil {
		fmt.Printf("%d are inside, and %d wait\n", len(info.Holders), len(info.Waiters))
	}
	close(leave)
	for range arrivals {
		err = errors.Join(err, <-results)
	}
	return err
}
