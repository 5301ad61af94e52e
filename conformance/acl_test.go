package conformance

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// documented returns the rules of the line in docs/deployment.md that starts
// with ACL SETUSER locks, and then with first.
func documented(t *testing.T, first string) []string {
	t.Helper()
	page, err := os.ReadFile("../docs/deployment.md")
	require.NoError(t, err)
	_, rest, found := strings.Cut(string(page), "\nACL SETUSER locks "+first+" ")
	require.True(t, found, "no ACL that starts with %s", first)
	line, _, _ := strings.Cut(rest, "\n")
	return append([]string{first}, strings.Fields(line)...)
}

func serverACL(t *testing.T) []string { return documented(t, "reset") }

func clusterACL(t *testing.T) []string {
	return slices.Concat(serverACL(t), documented(t, "+asking"), documented(t, "+spublish"))
}

// admit creates the user on servers, and returns an Access that logs in as it.
func admit(t *testing.T, a rig.Access, rules []string, servers ...*testredis.Server) rig.Access {
	t.Helper()
	args := []any{"acl", "setuser", "locks"}
	for _, rule := range rules {
		args = append(args, rule)
	}
	for _, s := range servers {
		rig.Do(t, s, args...)
	}
	a.Username, a.Password = "locks", "PASSWORD"
	return a
}

// assertNothingDenied passes over the CLIENT commands with which go-redis
// introduces itself, and whose failure it ignores.
func assertNothingDenied(t *testing.T, servers ...*testredis.Server) {
	t.Helper()
	for _, s := range servers {
		entries, err := rig.Admin(s).Do(t.Context(), "acl", "log", 128).Slice()
		require.NoError(t, err)
		for _, entry := range entries {
			assert.Regexp(t, "^client", entry.(map[any]any)["object"], "denied on %s", s.Addr())
		}
	}
}

// exercise makes every kind of call, and checks that nothing is logged.
func exercise(t *testing.T, access rig.Access) {
	const lease = 6 * time.Second
	var log journal
	ctx := t.Context()
	a, b := access.Client(t, log.option(), leasehold.WithLease(lease)), access.Client(t, log.option())
	contests := contendInQueue(t, "", a, b)
	opened := awaitLatch(t, a, b, "latch")
	awaitRenewal(t, lease, contests)
	var listed []string
	for info, err := range a.List(ctx, "") {
		require.NoError(t, err)
		listed = append(listed, info.Name)
	}
	assert.Contains(t, listed, "permits")
	free, err := a.Semaphore("permits", 3).Available(ctx)
	require.NoError(t, err)
	assert.Equal(t, 1, free)
	opened()
	handOff(t, contests)

	mu := a.Mutex("managed", leasehold.MinHold(50*time.Millisecond))
	held, h, err := mu.Lock(ctx)
	require.NoError(t, err)
	_, inner, err := mu.Lock(held)
	require.NoError(t, err)
	require.NoError(t, inner.Unlock())
	ticket, err := h.HandOver(ctx)
	require.NoError(t, err)
	_, _, err = b.Resume(ctx, ticket)
	require.NoError(t, err)

	// A long queue is swept for dead waiters.
	const crowd = 40
	done := make(chan error, crowd)
	for range crowd {
		go func() {
			done <- a.Mutex("managed").Do(ctx, leasehold.Forever, leasehold.AutoRenew, func(context.Context) error { return nil })
		}()
	}
	awaitQueue(t, a, "managed", crowd)
	broken, err := mu.ForceUnlock(ctx)
	require.NoError(t, err)
	assert.True(t, broken)
	for range crowd {
		require.NoError(t, receive(t, "the queue to drain", done))
	}
	require.NoError(t, a.Close())
	require.NoError(t, b.Close())
	assert.Empty(t, log.String())
}

// assertEachIsUsed checks that the servers have run every command that rules allow.
func assertEachIsUsed(t *testing.T, rules []string, servers ...*testredis.Server) {
	for _, rule := range rules {
		command, allowed := strings.CutPrefix(rule, "+")
		parent, _, _ := strings.Cut(command, "|") // Redis 6 counts no subcommands
		assert.True(t, !allowed || slices.ContainsFunc(servers, func(s *testredis.Server) bool {
			return calls(s, command)+calls(s, parent) > 0
		}), "%s is not needed", rule)
	}
}

func TestLeastACL(t *testing.T) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) {
		t.Parallel()
		d := rig.NewPair(t)
		primary := d.Shard("").Primary
		access := admit(t, d.Access(), serverACL(t), primary)
		access.Protocol = 2
		rig.Do(t, primary, "config", "resetstat")
		exercise(t, access)
		assertNothingDenied(t, primary)
		assertEachIsUsed(t, serverACL(t), primary)
	})
	t.Run("sentinel", func(t *testing.T) {
		t.Parallel()
		d := rig.NewWatched(t)
		exercise(t, admit(t, d.Access(), slices.Concat(serverACL(t), documented(t, "+psubscribe")), d.Primary, d.Replica))
		assertNothingDenied(t, d.Primary, d.Replica)
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		d := rig.NewSharded(t)
		exercise(t, admit(t, d.Access(), clusterACL(t), d.Nodes()...))
		assertNothingDenied(t, d.Nodes()...)
	})
	t.Run("quorum", func(t *testing.T) {
		t.Parallel()
		servers := rig.Independent(t, 3)
		access := admit(t, rig.Direct(servers...), serverACL(t), servers...)
		const lease = 6 * time.Second
		contests := contend(t, quorumKinds, "", access.Client(t, leasehold.WithLease(lease)), access.Client(t))
		awaitRenewal(t, lease, contests)
		handOff(t, contests)
		assertNothingDenied(t, servers...)
	})
}

func TestLeastACLWithoutChannels(t *testing.T) {
	t.Parallel()
	for name, dropped := range map[string][]string{
		"no channel":          {"&lock:*"},
		"no Pub/Sub commands": {"&lock:*", "+publish", "+subscribe", "+unsubscribe", "+ping"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			rules := serverACL(t)
			require.Subset(t, rules, dropped)
			rules = slices.DeleteFunc(rules, func(rule string) bool { return slices.Contains(dropped, rule) })
			d := rig.NewPair(t)
			primary := d.Shard("").Primary
			exercise(t, admit(t, d.Access(), rules, primary))
			assert.Zero(t, calls(primary, "subscribe"))
		})
	}
}

func TestWrongPasswordEndsTheWait(t *testing.T) {
	onEachReplicated(t, func(t *testing.T, d rig.Replicated) {
		access := d.Access()
		access.Username, access.Password = "locks", "hunter2"
		w := wait(t, mutex, access.Client(t), "a")
		receive(t, "the call to fail", w.done)
		require.ErrorIs(t, w.err, leasehold.ErrUnavailable)
		assert.ErrorContains(t, w.err, "WRONGPASS")
		assert.NotContains(t, w.err.Error(), access.Password)
	})
}
