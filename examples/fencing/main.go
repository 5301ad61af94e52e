// Fencing freezes a process that holds a lock until its lease has run out and
// another has written. When it thaws it writes too, and the store refuses.
//
// It freezes with SIGSTOP, so it needs Unix.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/examples/internal/demo"
)

// The store checks the token and writes in one step. In SQL that is
// UPDATE ... SET text = $1, token = $2 WHERE token <= $2.
var fencedWrite = redis.NewScript(`
if tonumber(ARGV[1]) < tonumber(redis.call('hget', KEYS[1], 'token') or '0') then
  return 0
end
redis.call('hset', KEYS[1], 'token', ARGV[1], 'text', ARGV[2])
return redis.call('expire', KEYS[1], ARGV[3])`)

// write asks the store to write in who's name, and prints its answer.
func write(ctx context.Context, env *demo.Env, who string, token int64) error {
	accepted, err := fencedWrite.Run(ctx, env.Redis, []string{env.Prefix + "report"}, token, "written by "+who, demo.DataTTL.Seconds()).Bool()
	if err != nil {
		return err
	}
	answer := "refused"
	if accepted {
		answer = "accepted"
	}
	fmt.Printf("%s writes with token %d: %s\n", who, token, answer)
	return nil
}

func main() {
	isA := flag.Bool("a", false, "be process A, which gets frozen")
	flag.Parse()
	if *isA {
		demo.Main(processA)
	} else {
		demo.Main(processB)
	}
}

func processA(ctx context.Context, env *demo.Env) error {
	mu := env.Locks.Mutex("report", leasehold.Fenced(), leasehold.UntilUnlock())
	_, hold, err := mu.TryLock(ctx, leasehold.Forever, 2*time.Second)
	if err != nil {
		return err
	}
	defer mu.Unlock(hold)
	if err := write(ctx, env, "A", hold.Token()); err != nil {
		return err
	}

	// A is frozen here. No check of the hold would help, since a pause can come
	// just after it. So that the write reaches the store, A ignores the hold's context.
	if _, err := bufio.NewReader(os.Stdin).ReadString('\n'); err != nil {
		return err
	}
	return write(ctx, env, "A", hold.Token())
}

func processB(ctx context.Context, env *demo.Env) error {
	a, err := env.Spawn(ctx, "-a")
	if err != nil {
		return err
	}
	defer a.Kill()
	if err := relay(a); err != nil {
		return err
	}
	if err := setFrozen(a.Process, true); err != nil {
		return err
	}
	fmt.Println("A is frozen, and B waits for its lease to run out")

	err = env.Locks.Mutex("report", leasehold.Fenced()).Do(ctx, 30*time.Second, leasehold.AutoRenew, func(ctx context.Context) error {
		token, _ := leasehold.TokenFrom(ctx)
		return write(ctx, env, "B", token)
	})
	if err != nil {
		return err
	}

	if err := setFrozen(a.Process, false); err != nil {
		return err
	}
	fmt.Println("A thaws, and carries on where it was")
	fmt.Fprintln(a.Input)
	if err := relay(a); err != nil {
		return err
	}
	if err := a.Wait(); err != nil {
		return err
	}
	text, err := env.Redis.HGet(ctx, env.Prefix+"report", "text").Result()
	if err != nil {
		return err
	}
	fmt.Printf("the store has %q\n", text)
	return nil
}

// relay prints the child's next line.
func relay(child *demo.Child) error {
	line, err := child.ReadLine()
	if err == nil {
		fmt.Println(line)
	}
	return err
}
