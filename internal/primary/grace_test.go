package primary

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// restart returns the server as it comes back with no data.
func (c *client) restart(id string) *fake {
	c.pass(10 * time.Second)
	f := newFake(id)
	f.started = c.now
	return f
}

func TestWhoGetsAGrace(t *testing.T) {
	for _, row := range []struct {
		name string
		// next returns the server that answers after old.
		next               func(c *client, old *fake) *fake
		survivor, newcomer bool // Each is set if such a client gives it a grace.
	}{
		{"a promoted replica", func(_ *client, old *fake) *fake { return old.promote("b") }, true, true},
		{"a promoted replica that lacks the record", func(_ *client, old *fake) *fake {
			f := old.promote("b")
			f.record = ""
			return f
		}, true, true},
		{"a restart with its data", func(c *client, old *fake) *fake {
			f := c.restart("b")
			f.record = old.record
			return f
		}, true, true},
		{"an empty restart", func(c *client, _ *fake) *fake { return c.restart("b") }, true, false},
		{"a new replication id of the same process", func(_ *client, old *fake) *fake {
			old.id = "b"
			return old
		}, false, false},
		{"a flush", func(_ *client, old *fake) *fake {
			old.record = ""
			return old
		}, false, false},
	} {
		for who, graced := range map[string]bool{"survivor": row.survivor, "newcomer": row.newcomer} {
			t.Run(row.name+"/"+who, func(t *testing.T) {
				c, old := newClient(t), newFake("a", follows)
				require.NoError(t, obstacle(c.visit(old)), "a first boot waits for nothing")
				f := row.next(c, old)
				if f.replicas = []string{follows}; who == "newcomer" {
					c = c.another()
				}
				if graced {
					require.ErrorIs(t, obstacle(c.ask(f)), ErrGrace, "the very first answer grants nothing")
					require.Equal(t, who == "survivor", c.events.Replaced)
					require.ErrorIs(t, obstacle(c.ask(f)), ErrGrace, "nor does one before the grace is written")
					writes := c.due(Write)
					require.Len(t, writes, 1)
					f.apply(writes[0].Edit, c.now)
					c.pass(Grace - 10*time.Millisecond)
					require.ErrorIs(t, obstacle(c.visit(f)), ErrGrace)
					c.pass(10 * time.Millisecond)
				}
				require.NoError(t, obstacle(c.visit(f)))
				require.Equal(t, digit(graced), f.graces)
			})
		}
	}
}

func TestARestartGetsOneGrace(t *testing.T) {
	for name, later := range map[string]time.Duration{"a survivor comes during it": time.Second, "a survivor comes after it": time.Minute} {
		t.Run(name, func(t *testing.T) {
			first, second, old := newClient(t), newClient(t), newFake("a")
			first.visit(old)
			second.visit(old)
			f := first.restart("b")
			first.visit(f)
			second.now = first.now.Add(later)
			require.Equal(t, later < Grace, obstacle(second.visit(f)) != nil)
			require.Equal(t, 1, f.graces)
		})
	}
}

func TestAPromotedServerInheritsWhatToWaitFor(t *testing.T) {
	c, old := newClient(t), newFake("a", follows, follows)
	old.sentinels = 3
	c.visit(old)
	f := old.promote("b")
	f.sentinels = 1
	c.visit(f)
	require.Equal(t, "b run-b run-a true 2 3", f.record)
	c.pass(Grace)
	require.ErrorIs(t, obstacle(c.ask(f)), ErrUnvouched)
}

func TestASucceededServerIsNeverTrusted(t *testing.T) {
	for name, knewIt := range map[string]bool{"the client knew it": true, "the client met its successor first": false} {
		t.Run(name, func(t *testing.T) {
			c, old := newClient(t), newFake("a", follows, follows)
			if c.visit(old); !knewIt {
				c = c.another()
			}
			c.visit(old.promote("b"))
			s, deposedAt := c.servers["a"], c.now
			old.replicas = []string{follows}
			for range 20 {
				c.pass(time.Minute)
				c.Dialled(s, old.info(), c.now, c.now)
				require.ErrorIs(t, c.visit(old).Err, ErrDeposed)
				require.Equal(t, "a", c.Brief(&c.site, c.now).Shunned)
			}
			require.Less(t, s.Trusted(), deposedAt.Add(Trust))
			require.LessOrEqual(t, s.Durable(), deposedAt)
			require.False(t, s.Usable(deposedAt))
			require.True(t, c.Abandoned(s), "its releases are sent again")
			require.Zero(t, old.graces)
		})
	}
}

func TestAFailoverThatIsCalledOff(t *testing.T) {
	for _, row := range []struct {
		name     string
		after    time.Duration
		replicas []string
		restored bool
	}{
		{"all its replicas follow it again", Grace, []string{follows, follows}, true},
		{"they only seem to, just after the failover", time.Second, []string{follows, follows}, false},
		{"one is still silent", Grace, []string{follows, silent}, false},
		{"one is still loading", Grace, []string{follows, loading}, false},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, old := newClient(t), newFake("a", follows, follows)
			c.visit(old)
			rival := old.promote("b")
			c.visit(rival)
			c.pass(row.after)
			if old.replicas = row.replicas; !row.restored {
				require.ErrorIs(t, c.visit(old).Err, ErrDeposed)
				return
			}
			require.ErrorIs(t, obstacle(c.visit(old)), ErrGrace, "its rival may have granted locks")
			require.ErrorIs(t, c.ask(rival).Err, ErrDeposed)
			c.pass(Grace)
			require.NoError(t, obstacle(c.visit(old)))
			require.Equal(t, 1, old.graces)
		})
	}
}

func TestShards(t *testing.T) {
	start := func(t *testing.T) (*client, *fake, *fake) {
		c, one, two := newClient(t), newFake("a", follows), newFake("b", follows)
		c.Prove(&c.site, false)
		for _, f := range []*fake{one, two, one, two} {
			require.NoError(t, obstacle(c.visit(f)), "another shard's answer is no failover")
		}
		return c, one, two
	}
	t.Run("each is vouched for by itself", func(t *testing.T) {
		c, one, two := start(t)
		c.pass(time.Minute)
		two.replicas = nil
		require.NoError(t, obstacle(c.ask(one)))
		require.ErrorIs(t, obstacle(c.ask(two)), ErrUnvouched)
	})
	t.Run("one fails over", func(t *testing.T) {
		c, one, two := start(t)
		require.ErrorIs(t, obstacle(c.visit(one.promote("c"))), ErrGrace)
		require.ErrorIs(t, c.ask(one).Err, ErrDeposed)
		require.NoError(t, obstacle(c.visit(two)))
	})
	t.Run("one restarts empty", func(t *testing.T) {
		c, _, two := start(t)
		require.ErrorIs(t, obstacle(c.visit(c.restart("c"))), ErrGrace)
		require.NoError(t, obstacle(c.visit(two)))
	})
}

func TestALosslessFailoverEndsTheGrace(t *testing.T) {
	const joined = "\nrun_id:run-a\r\nrole:slave\r\nmaster_replid:b\r\nmaster_replid2:a\r\n"
	for _, row := range []struct {
		name, from, to    string // The INFO of the former primary has this change.
		standalone, ended bool
	}{
		{name: "the former primary joined by a partial resync", ended: true},
		{name: "it needed a full copy", from: "master_replid2:a", to: "master_replid2:0"},
		{name: "it is still a primary", from: "slave", to: "master"},
		{name: "it follows another", from: "master_replid:b", to: "master_replid:c"},
		{name: "it is only another replica", from: "run-a", to: "run-c"},
		{name: "there is no cluster", standalone: true},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, old := newClient(t), newFake("a", follows)
			old.cluster = !row.standalone
			c.visit(old)
			f := old.promote("b")
			f.replicas = []string{follows}
			s := c.visit(f)
			require.Len(t, c.due(Compare), digit(f.cluster))
			require.Equal(t, f.cluster, s.Deferral.RetryAt < c.now.Add(time.Second), "a call looks again soon if the grace may end")

			edit, lossless := c.Compared(s.Server, strings.Replace(joined, row.from, row.to, 1))
			require.Equal(t, row.ended, lossless)
			if lossless {
				f.apply(edit, c.now)
			}
			require.Equal(t, row.ended, obstacle(c.visit(f)) == nil)
			require.Equal(t, row.ended, obstacle(c.another().visit(f)) == nil)
		})
	}
}

func TestAFailoverDuringAGraceIsNotLossless(t *testing.T) {
	c, first := newClient(t), newFake("a", follows)
	first.cluster = true
	c.visit(first)
	second := first.promote("b")
	c.visit(second)
	third := second.promote("c")
	third.graceEnd = second.graceEnd
	// Holders of the first may still believe, whatever the second had.
	_, lossless := c.Compared(c.visit(third).Server, "\nrun_id:run-b\r\nrole:slave\r\nmaster_replid:c\r\nmaster_replid2:b\r\n")
	require.False(t, lossless)
}
