// Latch has a coordinator wait until every shard of an import is done.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leasehold/leasehold/examples/internal/demo"
)

const (
	name   = "import:customers"
	shards = 3
)

func main() { demo.Main(run) }

func run(ctx context.Context, env *demo.Env) error {
	if err := env.Redis.Set(ctx, env.Prefix+"rows", 0, demo.DataTTL).Err(); err != nil {
		return err
	}
	// If a shard never finishes, the TTL ends the wait with ErrNotSet.
	set, err := env.Locks.Latch(name).TrySet(ctx, shards, 30*time.Second)
	if err != nil {
		return err
	}
	if !set {
		return errors.New("another import is under way")
	}
	return demo.Together(1+shards, func(i int) error {
		if i == 0 {
			return coordinate(ctx, env)
		}
		return importShard(ctx, env, i)
	})
}

func coordinate(ctx context.Context, env *demo.Env) error {
	if err := env.Locks.Latch(name).Wait(ctx); err != nil {
		return err
	}
	rows, err := env.Redis.GetDel(ctx, env.Prefix+"rows").Int()
	if err != nil {
		return err
	}
	fmt.Printf("the latch is open, and the coordinator finds %d rows\n", rows)
	return nil
}

// importShard shares only the latch's name with the coordinator, so it could run
// in any process.
func importShard(ctx context.Context, env *demo.Env, shard int) error {
	rows := 100 * shard
	if err := demo.Work(ctx, time.Duration(rows)*time.Millisecond); err != nil {
		return err
	}
	if err := env.Redis.IncrBy(ctx, env.Prefix+"rows", int64(rows)).Err(); err != nil {
		return err
	}
	fmt.Printf("shard %d has imported %d rows\n", shard, rows)
	return env.Locks.Latch(name).CountDown(ctx)
}
