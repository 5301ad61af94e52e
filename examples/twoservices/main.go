// Twoservices starts two processes that guard one handler with one lock. It calls
// both at once, then kills a holder mid-request and calls the other until it gets in.
//
// The lock is in the Redis at REDIS_URL, or else in an embedded one.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/leasehold/leasehold/examples/internal/demo"
)

func main() {
	portA := flag.String("port-a", "8460", "loopback `port` of service A; 0 picks a free one")
	portB := flag.String("port-b", "8461", "loopback `port` of service B; 0 picks a free one")
	only := flag.String("serve", "", "be one service on this `port`, until standard input ends")
	flag.Parse()
	demo.Main(func(ctx context.Context, env *demo.Env) error {
		if *only != "" {
			return serve(env, *only)
		}
		a, err := start(ctx, env, "A", *portA)
		if err != nil {
			return err
		}
		defer a.Kill()
		b, err := start(ctx, env, "B", *portB)
		if err != nil {
			return err
		}
		defer b.Kill()

		if err := callBoth(a, b); err != nil {
			return err
		}
		return killHolder(ctx, env, a, b)
	})
}

func callBoth(services ...service) error {
	fmt.Println("\nPaying for order 42 on both at once:")
	return demo.Together(len(services), func(i int) error {
		status, text, err := services[i].call("/orders/42/pay?takes=2s")
		if err == nil {
			fmt.Printf("  %s: %d %s\n", services[i].name, status, text)
		}
		return err
	})
}

func killHolder(ctx context.Context, env *demo.Env, a, b service) error {
	fmt.Println("\nPaying for order 43 on A, and killing A mid-request:")
	resp, err := http.Post(a.url+"/orders/43/pay?takes=1h", "", nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	a.Kill()
	killed := time.Now()
	info, err := env.Locks.Inspect(ctx, "order:43")
	if err != nil {
		return err
	}
	if len(info.Holders) == 0 {
		return errors.New("service A did not hold the lock")
	}
	holder := info.Holders[0]
	fmt.Printf("  process %d is dead, with %d ms of its lease left\n", holder.PID, holder.Remaining.Milliseconds())

	for refusals := 0; ; refusals++ {
		status, text, err := b.call("/orders/43/pay?takes=0s")
		if err != nil {
			return err
		}
		if status != http.StatusConflict {
			fmt.Printf("  B, after %d refusals and %d ms: %d %s\n", refusals, time.Since(killed).Milliseconds(), status, text)
			return nil
		}
		if err := demo.Work(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
}

// A service is a process that runs serve.
type service struct {
	*demo.Child
	name, url string
}

func start(ctx context.Context, env *demo.Env, name, port string) (service, error) {
	if port == "" {
		return service{}, fmt.Errorf("-port-%s is empty; give a port, or 0 for a free one", strings.ToLower(name))
	}
	child, err := env.Spawn(ctx, "-serve", port)
	if err != nil {
		return service{}, err
	}
	url, err := child.ReadLine()
	if err != nil {
		child.Kill()
		return service{}, fmt.Errorf("service %s did not start; -port-%s gives it another port", name, strings.ToLower(name))
	}
	fmt.Printf("Service %s is process %d, on %s\n", name, child.Process.Pid, url)
	return service{child, name, url}, nil
}

func (s service) call(path string) (status int, text string, err error) {
	resp, err := http.Post(s.url+path, "", nil)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return resp.StatusCode, strings.TrimSpace(string(body)), err
}
