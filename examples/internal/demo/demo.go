// Package demo is the set-up that the example programs share.
package demo

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
)

// DataTTL is the TTL of an example's own keys, so that none stays on a real server.
const DataTTL = time.Minute

const prefixVariable = "LEASEHOLD_EXAMPLE_PREFIX"

// An Env is the server at REDIS_URL, or else an embedded one.
type Env struct {
	Redis *redis.Client
	Locks *leasehold.Client
	// Prefix starts every key, and is new for each run.
	Prefix string
	url    string
}

// Main runs an example until it returns or is interrupted, and exits with
// status 1 if it fails.
func Main(run func(context.Context, *Env) error) {
	if err := connectAndRun(run); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func connectAndRun(run func(context.Context, *Env) error) error {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt)
	defer cancel()
	rdb, url, stop, err := embedded.Connect()
	if err != nil {
		return err
	}
	defer stop()
	if err := rdb.Ping(ctx).Err(); err != nil {
		return fmt.Errorf("cannot use Redis at %s: %w", rdb.Options().Addr, err)
	}
	env := &Env{Redis: rdb, url: url, Prefix: cmp.Or(os.Getenv(prefixVariable), "leasehold-example:"+rand.Text()+":")}
	if env.Locks, err = env.NewClient(); err != nil {
		return err
	}
	defer env.Locks.Close()
	return run(ctx, env)
}

// NewClient returns another Client for the same locks, as a replica would have.
func (e *Env) NewClient() (*leasehold.Client, error) {
	return leasehold.New(e.Redis, leasehold.WithPrefix(e.Prefix+"lock:"))
}

// Together runs task(0) to task(n-1) at once, and returns their errors.
func Together(n int, task func(i int) error) error {
	var wg sync.WaitGroup
	errs := make([]error, n)
	for i := range n {
		wg.Go(func() { errs[i] = task(i) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// Work stands for work that takes d, and stops when ctx ends.
func Work(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// A Child is another process of this program, in the same Env. It should end
// when its standard input does, so that it never outlives its parent.
type Child struct {
	*exec.Cmd
	// Input is its standard input.
	Input  io.Writer
	output *bufio.Reader
}

// Spawn starts a Child with these arguments. The caller must Kill it.
func (e *Env) Spawn(ctx context.Context, args ...string) (*Child, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "REDIS_URL="+e.url, prefixVariable+"="+e.Prefix)
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	return &Child{cmd, input, bufio.NewReader(output)}, cmd.Start()
}

// ReadLine returns the next line that the child prints.
func (c *Child) ReadLine() (string, error) {
	line, err := c.output.ReadString('\n')
	if err != nil {
		return "", fmt.Errorf("process %d ended early: %w", c.Process.Pid, err)
	}
	return strings.TrimSpace(line), nil
}

// Kill ends the child as a crash would, and waits for it. It may be called again.
func (c *Child) Kill() {
	_ = c.Process.Kill()
	_ = c.Wait()
}
