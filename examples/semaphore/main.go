// Semaphore runs exports of different sizes, all started at once, against a
// database that can spare four connections.
package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
)

const connections = 4

// needs is how many connections each export takes.
var needs = []int{1, 2, 4, 1, 1, 3, 2, 1}

func main() { demo.Main(run) }

func run(ctx context.Context, env *demo.Env) error {
	pool := env.Locks.Semaphore("export-connections", connections)
	var db database
	err := demo.Together(len(needs), func(i int) error {
		return pool.Do(ctx, needs[i], leasehold.Forever, leasehold.AutoRenew, func(ctx context.Context) error {
			return db.export(ctx, i+1, needs[i])
		})
	})
	if err != nil {
		return err
	}
	free, err := pool.Available(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("at most %d connections were in use, and %d permits are free again\n", db.peak, free)
	return nil
}

// A database counts its connections, and limits nothing itself.
type database struct {
	mu          sync.Mutex
	inUse, peak int
}

func (db *database) export(ctx context.Context, id, need int) error {
	fmt.Printf("export %d takes %d, which makes %d in use\n", id, need, db.count(need))
	defer db.count(-need)
	return demo.Work(ctx, 100*time.Millisecond)
}

func (db *database) count(change int) int {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.inUse += change
	db.peak = max(db.peak, db.inUse)
	return db.inUse
}
