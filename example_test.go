package leasehold_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

// exampleRedis stands for redis.NewClient and a server of your own.
func exampleRedis() (rdb *redis.Client, stop func()) {
	server, err := miniredis.Run()
	if err != nil {
		log.Panic(err)
	}
	rdb = redis.NewClient(&redis.Options{Addr: server.Addr()})
	return rdb, func() {
		rdb.Close()
		server.Close()
	}
}

// exampleClient is the set-up that the example of Client spells out.
func exampleClient() (locks *leasehold.Client, stop func()) {
	rdb, stopRedis := exampleRedis()
	locks, err := leasehold.New(rdb)
	if err != nil {
		log.Panic(err)
	}
	return locks, func() {
		locks.Close()
		stopRedis()
	}
}

func ExampleClient() {
	rdb, stop := exampleRedis()
	defer stop()

	locks, err := leasehold.New(rdb, leasehold.WithPrefix("shop:lock:"), leasehold.WithLease(10*time.Second))
	if err != nil {
		log.Panic(err)
	}
	defer locks.Close()

	fmt.Println(locks.Mutex("order:42").Key())
	// Output: shop:lock:{order:42}
}

func ExampleClient_Inspect() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("report", leasehold.UntilUnlock(), leasehold.Label("nightly run"))
	ctx, hold, err := mu.Lock(context.Background())
	if err != nil {
		log.Panic(err)
	}
	defer mu.Unlock(hold)

	info, err := locks.Inspect(ctx, "report")
	if err != nil {
		log.Panic(err)
	}
	fmt.Printf("a %s held by %q, with %d waiting\n", info.Kind, info.Holders[0].Label, len(info.Waiters))
	// Output: a mutex held by "nightly run", with 0 waiting
}

func ExampleMutex() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("order:42", leasehold.UntilUnlock())
	ctx, hold, err := mu.TryLock(context.Background(), 2*time.Second, leasehold.AutoRenew)
	if err != nil {
		log.Panic(err)
	}
	defer mu.Unlock(hold)
	fmt.Println("held:", mu.IsHeld(ctx))

	// A call without ctx is another owner, even on the same Mutex.
	_, _, err = mu.TryLock(context.Background(), 0, leasehold.AutoRenew)
	fmt.Println("busy:", errors.Is(err, leasehold.ErrBusy))
	// Output:
	// held: true
	// busy: true
}

// The context that a hold returns re-enters its lock. To keep a goroutine from
// re-entering, give it [leasehold.WithoutHolds].
func ExampleMutex_Do() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("order:42")
	err := mu.Do(context.Background(), time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		return mu.Do(ctx, 0, leasehold.AutoRenew, func(ctx context.Context) error {
			fmt.Println("depth:", mu.HoldCount(ctx))
			return nil
		})
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: depth: 2
}

// An explicit lease is not renewed, but it can be extended.
func ExampleHold() {
	locks, stop := exampleClient()
	defer stop()

	ctx, hold, err := locks.Mutex("import").TryLock(context.Background(), 0, time.Minute)
	if err != nil {
		log.Panic(err)
	}
	if err := hold.Extend(ctx, time.Hour); err != nil {
		log.Panic(err)
	}
	fmt.Println("held for about", time.Until(hold.Until()).Round(10*time.Minute))

	hold.Unlock()
	fmt.Println(hold.Err())
	fmt.Println(ctx.Err())
	// Output:
	// held for about 1h0m0s
	// leasehold: mutex "import": not held: it has been released
	// context canceled
}

func ExampleRWMutex() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	prices := locks.RWMutex("prices", leasehold.UntilUnlock())
	for reader := range 2 {
		_, hold, err := prices.RLock(ctx)
		if err != nil {
			log.Panic(err)
		}
		defer prices.RUnlock(hold)
		fmt.Println("reader", reader, "is in")
	}

	_, _, err := prices.TryLock(ctx, 0, leasehold.AutoRenew)
	fmt.Println("the writer is kept out:", errors.Is(err, leasehold.ErrBusy))
	// Output:
	// reader 0 is in
	// reader 1 is in
	// the writer is kept out: true
}

func ExampleSemaphore() {
	locks, stop := exampleClient()
	defer stop()

	exports := locks.Semaphore("exports", 5, leasehold.UntilUnlock())
	ctx, hold, err := exports.Acquire(context.Background(), 3)
	if err != nil {
		log.Panic(err)
	}
	defer exports.Release(hold)

	free, err := exports.Available(ctx)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(free, "free")
	// Output: 2 free
}

func ExampleMultiMutex() {
	locks, stop := exampleClient()
	defer stop()

	both := locks.MultiMutex([]string{"account:savings", "account:cash"})
	err := both.Do(context.Background(), time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		fmt.Println(locks.Mutex("account:savings").IsHeld(ctx), locks.Mutex("account:cash").IsHeld(ctx))
		return nil
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: true true
}

func ExampleLatch() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	done := locks.Latch("import")
	if _, err := done.TrySet(ctx, 2, time.Hour); err != nil {
		log.Panic(err)
	}
	var workers sync.WaitGroup
	defer workers.Wait()
	for range 2 {
		workers.Go(func() {
			fmt.Println("a shard is imported")
			if err := done.CountDown(ctx); err != nil {
				log.Panic(err)
			}
		})
	}

	if err := done.Wait(ctx); err != nil {
		log.Panic(err)
	}
	fmt.Println("all done")
	// Output:
	// a shard is imported
	// a shard is imported
	// all done
}

func ExampleFenced() {
	locks, stop := exampleClient()
	defer stop()

	// The store refuses a token below the highest that it has seen.
	var highest int64
	write := func(token int64) bool {
		highest = max(highest, token)
		return token == highest
	}

	mu := locks.Mutex("report", leasehold.UntilUnlock(), leasehold.Fenced())
	var tokens []int64
	for owner := range 2 {
		_, hold, err := mu.Lock(context.Background())
		if err != nil {
			log.Panic(err)
		}
		fmt.Println("owner", owner, "writes:", write(hold.Token()))
		tokens = append(tokens, hold.Token())
		mu.Unlock(hold)
	}
	fmt.Println("owner 0 writes late:", write(tokens[0]))
	// Output:
	// owner 0 writes: true
	// owner 1 writes: true
	// owner 0 writes late: false
}

func ExampleWrap() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	type Payment struct{ Order string }
	pay := leasehold.Wrap(locks, leasehold.Rule[Payment]{
		Name: "order",
		Key:  func(p Payment) (string, error) { return p.Order, nil },
		Busy: "This order is being paid for.",
	}, func(_ context.Context, p Payment) (string, error) {
		return "paid for order " + p.Order, nil
	})

	// Someone else has order 42.
	_, hold, err := locks.Mutex("order:42").Lock(ctx)
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	_, err = pay(ctx, Payment{Order: "42"})
	fmt.Println(err, errors.Is(err, leasehold.ErrBusy))
	fmt.Println(pay(ctx, Payment{Order: "43"}))
	// Output:
	// This order is being paid for. true
	// paid for order 43 <nil>
}

func ExampleRule_LockName() {
	rule := leasehold.Rule[string]{Name: "user", Key: func(id string) (string, error) { return id, nil }}
	fmt.Println(rule.LockName("42"))
	fmt.Println(rule.LockName("github:42"))
	// Output:
	// user:42 <nil>
	// user:github%3A42 <nil>
}

// With MinHold, the same request is refused even after the first has finished.
func ExampleValueKey() {
	locks, stop := exampleClient()
	defer stop()

	type Comment struct{ User, Text string }
	post := leasehold.Wrap(locks, leasehold.Rule[Comment]{
		Name:    "comment",
		Key:     leasehold.ValueKey[Comment](),
		Busy:    "You have just posted that.",
		Options: []leasehold.LockOption{leasehold.MinHold(time.Minute)},
	}, func(_ context.Context, c Comment) (int, error) {
		return fmt.Println("posted:", c.Text)
	})

	for _, text := range []string{"hello", "hello", "goodbye"} {
		if _, err := post(context.Background(), Comment{"ada", text}); err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// posted: hello
	// You have just posted that.
	// posted: goodbye
}

func ExampleHold_HandOver() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()
	_, hold, err := locks.Mutex("export", leasehold.UntilUnlock()).Lock(ctx)
	if err != nil {
		log.Panic(err)
	}

	ticket, err := hold.HandOver(ctx) // send it along with the job
	if err != nil {
		log.Panic(err)
	}

	// In the worker:
	ctx, hold, err = locks.Resume(ctx, ticket)
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	fmt.Println(locks.Mutex("export").IsHeld(ctx))
	// Output: true
}

func ExampleClient_List() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()
	_, hold, err := locks.Mutex("order:42", leasehold.UntilUnlock(), leasehold.Label("checkout")).Lock(ctx)
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	for info, err := range locks.List(ctx, "order:") {
		if err != nil {
			log.Panic(err)
		}
		for _, holder := range info.Holders {
			fmt.Println(info.Name, holder.Label, len(info.Waiters))
		}
	}
	// Output: order:42 checkout 0
}

// The timeout bounds only the wait. Without UntilUnlock, cancel would stop renewal.
func ExampleUntilUnlock() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("migrations", leasehold.UntilUnlock())
	waiting, cancel := context.WithTimeout(context.Background(), time.Minute)
	ctx, hold, err := mu.Lock(waiting)
	cancel()
	if err != nil {
		log.Panic(err)
	}
	defer mu.Unlock(hold)

	fmt.Println("the work may go on:", ctx.Err() == nil)
	// Output: the work may go on: true
}

// The goroutine waits for its parent's release. With the parent's holds it would
// enter at once, beside its parent.
func ExampleWithoutHolds() {
	locks, stop := exampleClient()
	defer stop()

	mu, sent := locks.Mutex("order:42"), make(chan error)
	sendReceipt := func(ctx context.Context) {
		sent <- mu.Do(ctx, time.Minute, leasehold.AutoRenew, func(context.Context) error {
			fmt.Println("the receipt is sent")
			return nil
		})
	}
	err := mu.Do(context.Background(), time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		go sendReceipt(leasehold.WithoutHolds(context.WithoutCancel(ctx)))
		fmt.Println("the order is paid")
		return nil
	})
	if err := errors.Join(err, <-sent); err != nil {
		log.Panic(err)
	}
	// Output:
	// the order is paid
	// the receipt is sent
}

func ExampleHold_Wanted() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("upload:7", leasehold.UntilUnlock())
	ctx, hold, err := mu.Lock(context.Background())
	if err != nil {
		log.Panic(err)
	}
	go func() {
		defer mu.Unlock(hold)
		select {
		case <-hold.Wanted():
			fmt.Println("the stalled upload gives way")
		case <-ctx.Done():
		}
	}()

	err = mu.Do(context.Background(), time.Minute, leasehold.AutoRenew, func(context.Context) error {
		fmt.Println("the new one resumes it")
		return nil
	})
	if err != nil {
		log.Panic(err)
	}
	// Output:
	// the stalled upload gives way
	// the new one resumes it
}

func ExampleClient_Shutdown() {
	locks, stop := exampleClient()
	defer stop()

	mu := locks.Mutex("report", leasehold.UntilUnlock())
	_, hold, err := mu.Lock(context.Background())
	if err != nil {
		log.Panic(err)
	}
	go func() {
		defer mu.Unlock(hold)
		fmt.Println("the report is finished")
	}()

	grace, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	fmt.Println("shutdown:", locks.Shutdown(grace))
	// Output:
	// the report is finished
	// shutdown: <nil>
}

func ExampleLockError() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	// Someone else has the stock.
	_, hold, err := locks.Mutex("stock", leasehold.UntilUnlock()).Lock(ctx)
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	err = locks.Mutex("order:42").Do(ctx, 0, leasehold.AutoRenew, func(ctx context.Context) error {
		return locks.Mutex("stock").Do(ctx, 0, leasehold.AutoRenew, func(context.Context) error { return nil })
	})
	var failed *leasehold.LockError
	if errors.As(err, &failed) && errors.Is(failed, leasehold.ErrBusy) {
		fmt.Println("busy:", failed.Kind, failed.Name)
	}
	// Output: busy: mutex stock
}

// Each caller is admitted by the size that it names, so a deploy can change the size.
func ExampleSemaphore_Do() {
	locks, stop := exampleClient()
	defer stop()

	before, after := locks.Semaphore("exports", 5), locks.Semaphore("exports", 10)
	err := before.Do(context.Background(), 5, time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		return after.Do(ctx, 5, time.Second, leasehold.AutoRenew, func(context.Context) error {
			fmt.Println("10 permits are in use")
			return nil
		})
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: 10 permits are in use
}

// Releasing the write hold around a read hold lets readers in, and no writer.
func ExampleRWMutex_downgrade() {
	locks, stop := exampleClient()
	defer stop()

	prices := locks.RWMutex("prices", leasehold.UntilUnlock())
	ctx, write, err := prices.Lock(context.Background())
	if err != nil {
		log.Panic(err)
	}
	_, read, err := prices.RLock(ctx)
	prices.Unlock(write)
	if err != nil {
		log.Panic(err)
	}
	defer prices.RUnlock(read)

	_, other, err := prices.TryRLock(context.Background(), 0, leasehold.AutoRenew)
	if err != nil {
		log.Panic(err)
	}
	defer prices.RUnlock(other)
	fmt.Println("another reader is in")
	// Output: another reader is in
}

func ExampleRule_limit() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	export := leasehold.Wrap(locks, leasehold.Rule[string]{
		Name:  "exports",
		Key:   func(tenant string) (string, error) { return tenant, nil },
		Limit: 2,
		Busy:  "Two exports are running already.",
	}, func(_ context.Context, tenant string) (string, error) { return "exported " + tenant, nil })

	// Both of one tenant's permits are in use.
	_, hold, err := locks.Semaphore("exports:acme", 2, leasehold.UntilUnlock()).Acquire(ctx, 2)
	if err != nil {
		log.Panic(err)
	}
	defer hold.Unlock()

	_, err = export(ctx, "acme")
	fmt.Println(err)
	fmt.Println(export(ctx, "globex"))
	// Output:
	// Two exports are running already.
	// exported globex <nil>
}

// A worker that repeats its call counts once.
func ExampleLatch_Arrive() {
	locks, stop := exampleClient()
	defer stop()
	ctx := context.Background()

	done := locks.Latch("import")
	if _, err := done.TrySet(ctx, 3, time.Hour); err != nil {
		log.Panic(err)
	}
	round, err := done.Round(ctx) // Send it along with each job.
	if err != nil {
		log.Panic(err)
	}
	for _, worker := range []string{"shard-1", "shard-1", "shard-2"} {
		if err := done.Arrive(ctx, round, worker); err != nil {
			log.Panic(err)
		}
	}
	fmt.Println(done.Count(ctx))
	// Output: 1 <nil>
}
