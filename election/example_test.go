package election_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/election"
)

func Example() {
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
	ctx := context.Background()

	reconcile := func(ctx context.Context) error {
		for leader, err := range election.New(locks, "controller", leasehold.AutoRenew).Watch(ctx) {
			fmt.Println(leader, "leads")
			return err // To return is to resign.
		}
		return context.Cause(ctx)
	}

	e := election.New(locks, "controller", 10*time.Second)
	err = e.Campaign(ctx, "replica-1", reconcile)
	if err != nil {
		log.Panic(err)
	}

	leader, err := e.Leader(ctx)
	fmt.Printf("then %q, %v\n", leader, err)
	// Output:
	// replica-1 leads
	// then "", <nil>
}
