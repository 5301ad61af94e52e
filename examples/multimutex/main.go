// Multimutex moves money between accounts, in opposite directions at once. Locking
// "from" and then "to" would deadlock, and not locking would lose updates.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
)

const (
	opening = 100
	rounds  = 5
)

var (
	accounts  = []string{"cash", "savings", "tax"}
	transfers = []transfer{{"cash", "savings", 7}, {"savings", "cash", 2}, {"savings", "tax", 3}, {"tax", "cash", 1}}
)

type transfer struct {
	from, to string
	amount   int
}

func (t transfer) run(ctx context.Context, env *demo.Env) error {
	both := env.Locks.MultiMutex([]string{"account:" + t.from, "account:" + t.to})
	return both.Do(ctx, 30*time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		fromKey, toKey := env.Prefix+t.from, env.Prefix+t.to
		from, fromErr := env.Redis.Get(ctx, fromKey).Int()
		to, toErr := env.Redis.Get(ctx, toKey).Int()
		if err := errors.Join(fromErr, toErr, demo.Work(ctx, 5*time.Millisecond)); err != nil {
			return err
		}
		return errors.Join(
			env.Redis.Set(ctx, fromKey, from-t.amount, demo.DataTTL).Err(),
			env.Redis.Set(ctx, toKey, to+t.amount, demo.DataTTL).Err(),
		)
	})
}

func main() { demo.Main(run) }

func run(ctx context.Context, env *demo.Env) error {
	for _, account := range accounts {
		if err := env.Redis.Set(ctx, env.Prefix+account, opening, demo.DataTTL).Err(); err != nil {
			return err
		}
	}
	n := rounds * len(transfers)
	fmt.Printf("%d transfers at once between %d accounts of %d\n", n, len(accounts), opening)
	if err := demo.Together(n, func(i int) error { return transfers[i%len(transfers)].run(ctx, env) }); err != nil {
		return err
	}

	total := 0
	for _, account := range accounts {
		balance, err := env.Redis.GetDel(ctx, env.Prefix+account).Int()
		if err != nil {
			return err
		}
		fmt.Printf("%s: %d\n", account, balance)
		total += balance
	}
	fmt.Printf("total: %d\n", total)
	return nil
}
