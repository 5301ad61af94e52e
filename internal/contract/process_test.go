package contract

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// jobVariable makes the test binary a child process, and holds its job as JSON.
const jobVariable = "LEASEHOLD_TEST_JOB"

// A childJob asks for the lock Calls times at once.
type childJob struct {
	Addr, Prefix string
	Kind         lockKind
	Permits      int // if set, one of so many in place of Kind
	MinHold      time.Duration
	Calls        int
}

// runChild prints "waits" and "holds" as they happen. A line of input makes a
// holder unlock and say what it has been told; the end of input ends the process.
func runChild(text string) error {
	var job childJob
	if err := json.Unmarshal([]byte(text), &job); err != nil {
		return err
	}
	rdb := redis.NewClient(&redis.Options{Addr: job.Addr, Protocol: protocol()})
	c, err := leasehold.New(rdb, leasehold.WithPrefix(job.Prefix), withShortLease, signalWaits)
	if err != nil {
		return err
	}
	l, _ := job.Kind.of(c, lockName, leasehold.MinHold(job.MinHold))
	if job.Permits > 0 {
		l = permits{c.Semaphore(lockName, job.Permits), 1}
	}
	waits, unlock := make(chan struct{}, job.Calls), make(chan struct{}, 1)
	go func() {
		for range waits {
			fmt.Println("waits")
		}
	}()
	for range job.Calls {
		go func() {
			ctx, h, err := l.Lock(context.WithValue(context.Background(), waitsKey{}, waits))
			if err != nil {
				fmt.Println(err)
				return
			}
			fmt.Println("holds")
			<-unlock
			lost := func(err error) bool { return errors.Is(err, leasehold.ErrLost) }
			fmt.Println("lost:", lost(h.Err()), lost(l.Unlock(h)), lost(context.Cause(ctx)))
		}()
	}
	input := bufio.NewScanner(os.Stdin)
	for input.Scan() {
		unlock <- struct{}{}
	}
	return input.Err()
}

// A childProcess runs a childJob until it is killed, at the latest when the test ends.
type childProcess struct {
	t     *testing.T
	cmd   *exec.Cmd
	input io.Writer
	lines chan string
}

func (s scene) spawn(job childJob) *childProcess {
	t := s.t
	job.Addr, job.Prefix, job.Kind, job.Calls = s.addrs[0], s.prefix, s.kind, max(job.Calls, 1)
	text, err := json.Marshal(job)
	require.NoError(t, err)
	self, err := os.Executable()
	require.NoError(t, err)

	p := &childProcess{t: t, cmd: exec.Command(self), lines: make(chan string, 2*job.Calls+1)}
	p.cmd.Env = append(os.Environ(), jobVariable+"="+string(text))
	p.input, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	output, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	t.Cleanup(p.kill)
	go func() {
		defer close(p.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.lines <- lines.Text()
		}
	}()
	return p
}

func (p *childProcess) says(want string) *childProcess {
	p.t.Helper()
	require.Equal(p.t, want, receive(p.t, p.lines))
	return p
}

func (p *childProcess) kill() {
	_ = p.cmd.Process.Kill() // it may be dead already
	_ = p.cmd.Wait()
}

func TestAKilledHoldersLockFreesItself(t *testing.T) {
	contract(t, allKindsAndMany, oneServer, func(t *testing.T, s scene) {
		holder := s.spawn(childJob{}).says("holds")
		next := s.rival().queue()
		time.Sleep(shortLease * 4 / 3)
		next.stillWaits()

		holder.kill()
		killed := time.Now()
		assert.Less(t, next.granted().ended.Sub(killed), shortLease+leeway)
		next.release()
		s.drains()
	})
}

func TestMinHoldOutlastsACrash(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		const minHold = 2 * shortLease
		began := time.Now()
		s.spawn(childJob{MinHold: minHold}).says("holds").kill()
		killed := time.Now()
		assert.WithinRange(t, s.rival().enter().ended, began.Add(minHold), killed.Add(minHold+leeway))
	})
}

func TestKilledWaitersDelayTheLivingByOnePlaceInAll(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		const dead = 10
		b := s.rival()
		_, h := b.hold(longLease)
		waiters := s.spawn(childJob{Calls: dead})
		for range dead {
			waiters.says("waits")
		}
		living := b.queue()
		waiters.kill()
		killed := time.Now()

		inTurn(t, h, living)
		assert.Less(t, living.ended.Sub(killed), placeLease+leeway)
		s.drains()
	})
}

func TestTheLivingDoNotKeepAKilledShareAlive(t *testing.T) {
	contract(t, []lockKind{asReader, asPermit}, oneServer, func(t *testing.T, s scene) {
		c, job := s.client(withShortLease), childJob{}
		share, whole := s.lock(c), s.rival()
		if s.kind == asPermit {
			job.Permits = 2
			share, whole = s.permits(c, 1, 2), s.permits(c, 2, 2)
		}
		ctx, h := share.hold(leasehold.AutoRenew)
		holder := s.spawn(job).says("holds")
		share.hasDepths("1", "1")
		holder.kill()
		killed := time.Now()

		eventually(t, "one share is left", func() bool { return len(inspected(t, c, lockName).Holders) == 1 })
		assert.Less(t, time.Since(killed), shortLease+leeway)
		require.NoError(t, ctx.Err())
		whole.isBusy()
		share.hasDepths("1")
		share.release(h)
		whole.isFree()
		s.drains()
	})
}
