package contract

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

func ticketFor(t *testing.T, h *leasehold.Hold) string {
	t.Helper()
	ticket, err := h.HandOver(t.Context())
	require.NoError(t, err)
	return ticket
}

func (k namedKind) ticket(t *testing.T, c *leasehold.Client, lease time.Duration, opts ...leasehold.LockOption) string {
	t.Helper()
	_, h := k.hold(t, c, "a", lease, opts...)
	return ticketFor(t, h)
}

func resumed(t *testing.T, c *leasehold.Client, ticket string) (context.Context, *leasehold.Hold) {
	t.Helper()
	ctx, h, err := c.Resume(t.Context(), ticket)
	require.NoError(t, err)
	return ctx, h
}

func requireResumeFails(t *testing.T, c *leasehold.Client, ticket string, want error) {
	t.Helper()
	ctx, h, err := c.Resume(t.Context(), ticket)
	require.ErrorIs(t, err, want, "ticket %q", ticket)
	require.Nil(t, h)
	require.Equal(t, t.Context(), ctx)
}

func TestHandOverMovesTheHold(t *testing.T) {
	onEachNamedKind(t, allTopologies, func(t *testing.T, e *env, k namedKind) {
		const name, label = "a{\xff\"\n", "job\xfe"
		first, second := e.client(), e.client()
		ctx, h := k.hold(t, first, name, leasehold.AutoRenew, leasehold.Label(label))
		before := inspectedHolder(t, first, name)
		ticket := ticketFor(t, h)
		assert.Regexp(t, `^[\w.-]+$`, ticket, "it needs no quoting in a URL, a header or a shell")
		assert.ErrorIs(t, context.Cause(ctx), leasehold.ErrNotHeld)
		assert.ErrorIs(t, h.Unlock(), leasehold.ErrNotHeld)
		assert.ErrorIs(t, h.Extend(t.Context(), time.Hour), leasehold.ErrNotHeld)
		_, err := h.HandOver(t.Context())
		assert.ErrorIs(t, err, leasehold.ErrNotHeld)
		assert.Equal(t, before.Owner, inspectedHolder(t, first, name).Owner)

		ctx, h = resumed(t, second, " "+ticket+"\n")
		requireResumeFails(t, second, ticket, leasehold.ErrLost)
		requireResumeFails(t, first, ticket, leasehold.ErrLost)
		after := inspectedHolder(t, first, name)
		assert.NotEqual(t, before.Owner, after.Owner)
		after.Owner, after.Age, after.Remaining = before.Owner, before.Age, before.Remaining
		assert.Equal(t, before, after)
		if k.kind != leasehold.KindSemaphore {
			_, inner, err := k.take(ctx, second, name, leasehold.AutoRenew)
			require.NoError(t, err, "the context re-enters")
			require.NoError(t, inner.Unlock())
		}

		_, h = resumed(t, first, ticketFor(t, h))
		require.NoError(t, h.Unlock())
		assert.Empty(t, listedNames(t, first, ""))
		requireResumeFails(t, second, ticket, leasehold.ErrLost)
	})
}

func TestHandOverToAnotherProcess(t *testing.T) {
	const variable = "LEASEHOLD_TEST_RESUME"
	if words := strings.Fields(os.Getenv(variable)); len(words) == 3 {
		e := newEnv(t, topology{start: func(*testing.T) []string { return words[:1] }})
		_, h := resumed(t, e.client(leasehold.WithPrefix(words[1])), words[2])
		fmt.Println("token", h.Token())
		_, _ = io.Copy(io.Discard, os.Stdin)
		require.NoError(t, h.Unlock())
		return
	}
	onEach(t, oneServer, func(t *testing.T, e *env) {
		const lease = 4 * time.Second
		first, onCall := e.client(leasehold.WithLease(lease)), e.client()
		_, h := namedKinds[0].hold(t, first, "a", leasehold.AutoRenew, leasehold.Fenced())
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestHandOverToAnotherProcess$")
		child.Env = append(os.Environ(), fmt.Sprintf("%s=%s %s %s", variable, e.addrs[0], e.prefix, ticketFor(t, h)))
		require.NoError(t, first.Close())
		stdin, err := child.StdinPipe()
		require.NoError(t, err)
		stdout, err := child.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, child.Start())
		line, _ := bufio.NewReader(stdout).ReadString('\n')
		require.Equal(t, fmt.Sprintln("token", h.Token()), line)

		eventually(t, "the child has renewed it", func() bool {
			holder := inspectedHolder(t, onCall, "a")
			require.Equal(t, child.Process.Pid, holder.PID)
			require.LessOrEqual(t, holder.Remaining, lease)
			return holder.Age+holder.Remaining > lease+time.Second
		})
		require.NoError(t, stdin.Close())
		require.NoError(t, child.Wait())
		_, next := namedKinds[0].hold(t, onCall, "a", time.Hour, leasehold.Fenced())
		assert.Greater(t, next.Token(), h.Token())
	})
}

func TestResumeOnceAmongRivals(t *testing.T) {
	onEachNamedKind(t, []topology{onMiniredis, onRedis, onCluster, onRedisson, onQuorum}, func(t *testing.T, e *env, k namedKind) {
		c := e.client()
		ticket := k.ticket(t, c, time.Hour)
		var (
			wg      sync.WaitGroup
			winners syncList[*leasehold.Hold]
		)
		for _, rival := range []*leasehold.Client{c, c, e.client(), e.client(), e.client()} {
			wg.Go(func() {
				if _, h, err := rival.Resume(t.Context(), ticket); err == nil {
					winners.add(h)
				} else {
					assert.ErrorIs(t, err, leasehold.ErrLost)
				}
			})
		}
		wg.Wait()
		// Rivals can split the servers of a quorum, or names in different slots, between them.
		if canSplit := e.quorum || e.cluster && k.name == "multi"; canSplit && len(winners.all()) == 0 {
			eventually(t, "the lock is free", func() bool { return len(listedNames(t, c, "")) == 0 })
			return
		}
		require.Len(t, winners.all(), 1)
		assert.NoError(t, winners.all()[0].Unlock())
	})
}

func TestResumeSurvivesADroppedReply(t *testing.T) {
	onEachNamedKind(t, []topology{onMiniredis, onRedis, onRedisson}, func(t *testing.T, e *env, k namedKind) {
		for _, lease := range []time.Duration{leasehold.AutoRenew, time.Hour} {
			c, link := e.linked()
			_, h := k.hold(t, c, "a", lease)
			extension := link.DropReply(faultlink.Contains("renew"))
			ticket := ticketFor(t, h)
			receive(t, extension.Fired())
			resumption := link.DropReply(faultlink.Contains("resume"))
			_, h = resumed(t, c, ticket)
			receive(t, resumption.Fired())
			assert.Equal(t, 1, inspectedHolder(t, c, "a").Depth)
			require.NoError(t, h.Unlock())
			assert.Empty(t, listedNames(t, c, ""))
		}
	})
}

func TestResumeThatIsCancelledLeavesOnlyMinHold(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked()
		for _, minHold := range []time.Duration{0, time.Hour} {
			ticket := namedKinds[0].ticket(t, c, time.Hour, leasehold.MinHold(minHold))
			reply := link.HoldReply(faultlink.Contains("resume"))
			ctx, cancel := context.WithCancel(t.Context())
			go func() {
				<-reply.Fired()
				cancel()
			}()
			_, _, err := c.Resume(ctx, ticket)
			require.ErrorIs(t, err, context.Canceled)
			reply.Release()
			eventually(t, "it is undone", func() bool {
				holders := inspected(t, c, "a").Holders
				return minHold == 0 && len(holders) == 0 || minHold > 0 && len(holders) == 1 && holders[0].Kept
			})
		}
	})
}

func TestHandOverIsNotUndoneByALateFirstRequest(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		// The read times out in time for the request to be sent again.
		link := faultlink.New(t, e.addrs[0])
		first := e.clientWith(redis.UniversalOptions{Addrs: []string{link.Addr()}, ReadTimeout: time.Second}, withPatience)
		second := e.client()
		_, h := namedKinds[0].hold(t, first, "warm-up", time.Hour)
		require.NoError(t, h.Unlock())
		late := link.HoldRequest(faultlink.Contains("take"))
		ticket := namedKinds[0].ticket(t, first, time.Hour)
		_, h = resumed(t, second, ticket)
		require.NoError(t, h.Unlock())

		late.Release()
		receive(t, late.Answered())
		assert.Empty(t, inspected(t, second, "a").Holders)
		requireResumeFails(t, second, ticket, leasehold.ErrLost)
	})
}

func TestHandOverKeepsTheLeaseAndItsLimits(t *testing.T) {
	onEach(t, []topology{onMiniredis, onRedis, onQuorum}, func(t *testing.T, e *env) {
		c := e.client()
		_, h := namedKinds[0].hold(t, c, "fixed", time.Hour)
		for _, rdb := range e.rdbs {
			eventually(t, "it has aged", func() bool {
				ttl := rdb.PTTL(t.Context(), c.Mutex("fixed").Key()).Val()
				return ttl > 0 && ttl < time.Hour-300*time.Millisecond
			})
		}
		_, h = resumed(t, c, ticketFor(t, h))
		assert.Less(t, inspectedHolder(t, c, "fixed").Remaining, time.Hour-200*time.Millisecond)
		assert.Greater(t, time.Until(h.Until()), 50*time.Minute)

		_, h = namedKinds[0].hold(t, c, "min", time.Minute, leasehold.MinHold(time.Hour))
		_, h = resumed(t, c, ticketFor(t, h))
		require.NoError(t, h.Unlock())
		assert.Greater(t, inspectedHolder(t, c, "min").Remaining, 50*time.Minute)

		ctx, _ := resumed(t, c, namedKinds[0].ticket(t, c, 2*time.Second, leasehold.Renewed(), leasehold.MaxHold(100*time.Millisecond)))
		assert.ErrorIs(t, causeOf(t, ctx), leasehold.ErrLost)
	})
}

func TestResumeOfAStaleTicket(t *testing.T) {
	onEachNamedKind(t, []topology{onMiniredis, onRedis, onRedisson, onQuorum}, func(t *testing.T, e *env, k namedKind) {
		c := e.client(leasehold.WithLease(2 * time.Second))
		ticket := k.ticket(t, c, leasehold.AutoRenew)
		requireResumeFails(t, e.client(leasehold.WithPrefix(e.prefix+"other:")), ticket, leasehold.ErrLost)
		eventually(t, "nobody has renewed it", func() bool { return len(inspected(t, c, "a").Holders)+len(inspected(t, c, "~a").Holders) == 0 })
		requireResumeFails(t, c, ticket, leasehold.ErrLost)
		_, _, err := k.take(t.Context(), c, "a", time.Hour)
		require.NoError(t, err)
		successor := inspectedHolder(t, c, "a").Owner
		requireResumeFails(t, c, ticket, leasehold.ErrLost)
		assert.Equal(t, successor, inspectedHolder(t, c, "a").Owner)
	})
}

func TestResumeWithOneNameGoneFreesTheRest(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		for _, name := range []string{"a", "~a"} {
			ticket := namedKinds[1].ticket(t, c, time.Hour)
			_, err := c.Mutex(name).ForceUnlock(t.Context())
			require.NoError(t, err)
			requireResumeFails(t, c, ticket, leasehold.ErrLost)
			eventually(t, "both are free", func() bool { return len(listedNames(t, c, "")) == 0 })
		}
	})
}

func TestResumeOfAMalformedTicket(t *testing.T) {
	t.Parallel()
	c := newEnv(t, onMiniredis).client()
	ticket := namedKinds[0].ticket(t, c, time.Hour)
	bad := []string{"nonsense", "leasehold1.e30", "leasehold1.bnVsbA", ticket[1:], ticket + "AA", ticket + ticket, strings.ToUpper(ticket)}
	for i := range ticket {
		bad = append(bad, ticket[:i])
	}
	for _, text := range bad {
		requireResumeFails(t, c, text, leasehold.ErrInvalid)
	}
	resumed(t, c, ticket)
}

func TestHandOverThatFailsLeavesTheHold(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked(leasehold.WithTimeout(time.Second))
		fails := func(h *leasehold.Hold, want error) {
			t.Helper()
			ticket, err := h.HandOver(t.Context())
			require.ErrorIs(t, err, want)
			assert.Empty(t, ticket)
		}
		fails(nil, leasehold.ErrNotHeld)
		ctx, h := namedKinds[0].hold(t, c, "a", time.Hour)
		_, inner, err := c.Mutex("a").Lock(ctx)
		require.NoError(t, err)
		fails(h, leasehold.ErrInvalid)
		fails(inner, leasehold.ErrInvalid)
		require.NoError(t, inner.Unlock())

		link.Silence(faultlink.Both)
		fails(h, leasehold.ErrUnavailable)
		link.Resume()
		assert.NoError(t, ctx.Err())
		assert.NoError(t, h.Err())

		_, err = c.Mutex("a").ForceUnlock(t.Context())
		require.NoError(t, err)
		fails(h, leasehold.ErrLost)
	})
}

func TestHandOverLetsNoWaiterIn(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		c := e.client()
		_, h := namedKinds[0].hold(t, c, "a", leasehold.AutoRenew, leasehold.Label("first"))
		tickets := make(chan string, 1)
		go func() {
			// It may hand over at once, while it still rests on an offer.
			_, h, err := c.Mutex("a", leasehold.Label("second")).TryLock(t.Context(), patience, time.Hour)
			assert.NoError(t, err)
			ticket, err := h.HandOver(t.Context())
			assert.NoError(t, err)
			tickets <- ticket
		}()
		eventually(t, "it waits", func() bool { return len(inspected(t, c, "a").Waiters) == 1 })
		_, h = resumed(t, e.client(), ticketFor(t, h))
		assert.Equal(t, "first", inspectedHolder(t, c, "a").Label)
		assert.Len(t, inspected(t, c, "a").Waiters, 1)
		require.NoError(t, h.Unlock())

		_, h = resumed(t, c, receive(t, tickets))
		assert.Equal(t, "second", inspectedHolder(t, c, "a").Label)
		assert.Greater(t, time.Until(h.Until()), 50*time.Minute)
	})
}

func TestHandOverAndUnlockRace(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		for range 20 {
			_, h := namedKinds[0].hold(t, c, "a", time.Hour)
			unlocked := make(chan error)
			go func() { unlocked <- h.Unlock() }()
			ticket, err := h.HandOver(t.Context())
			if err != nil {
				require.ErrorIs(t, err, leasehold.ErrNotHeld)
				require.NoError(t, receive(t, unlocked))
				continue
			}
			require.ErrorIs(t, receive(t, unlocked), leasehold.ErrNotHeld)
			_, next := resumed(t, c, ticket)
			require.NoError(t, next.Unlock())
		}
	})
}
