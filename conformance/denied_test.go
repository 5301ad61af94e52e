package conformance

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// The ways in which a hosted service withholds a command.
var denials = map[string]func(t *testing.T, command string) (rig.Shard, rig.Access){
	"by ACL": func(t *testing.T, command string) (rig.Shard, rig.Access) {
		p := testredis.NewPair(t)
		rig.Do(t, p.Primary, "acl", "setuser", "app", "on", ">secret", "~*", "&*", "+@all", "-"+command)
		a := rig.Direct(p.Primary)
		a.Username, a.Password = "app", "secret"
		return rig.Shard{Primary: p.Primary, Replica: p.Replica}, a
	},
	"by renaming": func(t *testing.T, command string) (rig.Shard, rig.Access) {
		primary := testredis.New(t, "--rename-command", command, "hidden")
		replica := replicaOf(t, primary)
		rig.Do(t, primary, "set", "k", "v")
		rig.Await(t, "the first copy", func() error { return rig.Admin(replica).Get(t.Context(), "k").Err() })
		rig.Do(t, primary, "del", "k")
		rig.Await(t, "the stream", func() error { return rig.Want(rig.Admin(replica).Exists(t.Context(), "k").Val() == 0, "k") })
		rig.Await(t, "the first acknowledgement", func() error {
			line := rig.Info(primary, "replication", "slave0")
			return rig.Want(!strings.Contains(line, "offset=0,"), line)
		})
		return rig.Shard{Primary: primary, Replica: replica}, rig.Direct(primary)
	},
}

func onEachDenial(t *testing.T, command string, test func(*testing.T, rig.Shard, rig.Access)) {
	t.Parallel()
	for name, start := range denials {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, access := start(t, command)
			test(t, s, access)
		})
	}
}

// cycle takes and releases every kind of lock.
func cycle(t *testing.T, c *leasehold.Client) {
	t.Helper()
	for _, k := range kinds {
		require.NoError(t, take(t, k.hold, c, k.name).Unlock())
	}
}

// assertWarnings closes c, and checks that it has logged one line with each text, and no other.
func assertWarnings(t *testing.T, c *leasehold.Client, log *journal, texts ...string) {
	t.Helper()
	require.NoError(t, c.Close())
	assert.Equal(t, len(texts), strings.Count(log.String(), "\n"), log.String())
	for _, text := range texts {
		assert.Contains(t, log.String(), text)
	}
}

func TestInfoDenied(t *testing.T) {
	onEachDenial(t, "info", func(t *testing.T, s rig.Shard, access rig.Access) {
		var usualLog, strictLog, offLog journal
		usual := access.Client(t, usualLog.option())
		demanding := access.Client(t, strictLog.option(), strict)
		off := access.Client(t, offLog.option(), leasehold.WithReplicas(0))
		cycle(t, usual)
		cycle(t, demanding)
		cycle(t, off)

		require.NoError(t, s.Replica.Freeze())
		assertPrompt(t, usual, "a")
		assert.ErrorIs(t, try(t, mutex, demanding, "b"), leasehold.ErrUnavailable)
		awaitNoLocks(t, s.Primary)
		assertWarnings(t, usual, &usualLog, "INFO is denied")
		assertWarnings(t, demanding, &strictLog)
		assertWarnings(t, off, &offLog)
	})
}

func TestWaitDenied(t *testing.T) {
	onEachDenial(t, "wait", func(t *testing.T, s rig.Shard, access rig.Access) {
		var usualLog, offLog journal
		usual := access.Client(t, usualLog.option())
		off := access.Client(t, offLog.option(), leasehold.WithReplicas(0))
		cycle(t, usual)
		cycle(t, off)
		assertWarnings(t, usual, &usualLog)

		// Waiting cannot mend it, so even a call that would wait for ever ends.
		w := wait(t, mutex, access.Client(t, strict), "a")
		receive(t, "the call to fail", w.done)
		assert.ErrorIs(t, w.err, leasehold.ErrUnavailable)
		assert.ErrorContains(t, w.err, "WAIT")
		awaitNoLocks(t, s.Primary)

		for name, call := range callsThatWait {
			var log journal
			c := access.Client(t, log.option())
			for i := range 2 {
				assert.NoError(t, call(t, c, name+strconv.Itoa(i)))
			}
			assertWarnings(t, c, &log, "WAIT is denied")
			assert.NoError(t, call(t, off, name))
		}
		assertWarnings(t, off, &offLog)
	})
}

func TestInfoAndWaitDenied(t *testing.T) {
	t.Parallel()
	s := testredis.New(t)
	rig.Do(t, s, "acl", "setuser", "default", "-info", "-wait")
	var log journal
	c := rig.Direct(s).Client(t, log.option())
	cycle(t, c)
	assertWarnings(t, c, &log, "INFO is denied", "WAIT is denied")
}

// awaitRetry checks that a Client soon uses a command that it was denied. It is
// promised to try again within about 10 s.
func awaitRetry(t *testing.T, s rig.Shard, command string, used func() bool) {
	t.Helper()
	require.False(t, used())
	rig.Do(t, s.Primary, "acl", "setuser", "app", "+"+command)
	allowed := time.Now()
	for !used() {
		require.Less(t, time.Since(allowed), 15*time.Second, "%s is not tried again", command)
		time.Sleep(100 * time.Millisecond)
	}
}

func TestDeniedInfoIsTriedAgain(t *testing.T) {
	t.Parallel()
	s, access := denials["by ACL"](t, "info")
	c := warm(t, access)
	// With INFO, the Client keeps the record, and no longer needs WAIT.
	awaitRetry(t, s, "info", func() bool {
		before := calls(s.Primary, "wait")
		cycle(t, c)
		return calls(s.Primary, "wait") == before && len(records(t, s.Primary)) > 0
	})
}

func TestDeniedWaitIsTriedAgain(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string][]leasehold.Option{"by default": nil, "WithReplicas": {strict}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, access := denials["by ACL"](t, "wait")
			c, before := access.Client(t, opts...), calls(s.Primary, "wait")
			awaitRetry(t, s, "wait", func() bool {
				return callsThatWait["MinHold"](t, c, "a") == nil && calls(s.Primary, "wait") > before
			})
		})
	}
}
