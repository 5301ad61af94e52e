package testredis

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// closers is what a server or a topology must close, newest first.
type closers struct {
	mu    sync.Mutex
	funcs []func()
}

func (c *closers) add(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.funcs = append(c.funcs, f)
}

func (c *closers) close() {
	c.mu.Lock()
	funcs := c.funcs
	c.funcs = nil
	c.mu.Unlock()
	for _, f := range slices.Backward(funcs) {
		f()
	}
}

func own[T io.Closer](c *closers, client T) T {
	c.add(func() { _ = client.Close() })
	return client
}

// startMany starts n servers, which c closes.
func (c *closers) startMany(n int, config string, args []string) ([]*Server, error) {
	servers := make([]*Server, n)
	for i := range servers {
		s, err := start(config, args)
		if err != nil {
			return nil, err
		}
		c.add(s.Close)
		servers[i] = s
	}
	return servers, nil
}

// await polls check until it passes, and otherwise returns its last error.
func await(what string, check func() error) error {
	deadline := time.Now().Add(patience)
	for {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s: %w", patience, what, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func addrs(servers []*Server) []string {
	all := make([]string, len(servers))
	for i, s := range servers {
		all[i] = s.Addr()
	}
	return all
}

func (s *Server) do(args ...any) error {
	if err := s.admin.Do(context.Background(), args...).Err(); err != nil {
		return fmt.Errorf("%v on %s: %w", args, s.Addr(), err)
	}
	return nil
}

// says checks that the reply to a command holds want at least n times.
func (s *Server) says(want string, n int, args ...any) error {
	reply, err := s.admin.Do(context.Background(), args...).Result()
	if err != nil {
		return fmt.Errorf("%v on %s: %w", args, s.Addr(), err)
	}
	if text := fmt.Sprint(reply); strings.Count(text, want) < n {
		return fmt.Errorf("%v on %s lacks %q: %s", args, s.Addr(), want, text)
	}
	return nil
}

// AwaitReplica returns once a replica of s acknowledges a write, which is later
// than when it shows as connected. It leaves no key.
func (s *Server) AwaitReplica() error { return s.AwaitReplicas(1) }

// AwaitReplicas is AwaitReplica for a number of them.
func (s *Server) AwaitReplicas(replicas int) error {
	ctx, n := context.Background(), 0
	return await("a replica of "+s.Addr(), func() error {
		key := "testredis:" + strconv.Itoa(n)
		pipe := s.admin.Pipeline()
		pipe.Set(ctx, key, "", 0)
		pipe.Del(ctx, key)
		acks := pipe.Do(ctx, "wait", replicas, 50)
		if _, err := pipe.Exec(ctx); err != nil {
			if redis.HasErrorPrefix(err, "MOVED") {
				n++
			}
			return err
		}
		if got, _ := acks.Int(); got < replicas {
			return fmt.Errorf("%d of %d acknowledgements", got, replicas)
		}
		return nil
	})
}
