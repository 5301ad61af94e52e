package primary

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/clock"
)

func TestTrustEndsBeforeAGraceCan(t *testing.T) {
	c := newClient(t)
	s := c.visit(newFake("a", follows)).Server
	// A replica that shows a lag of 1 may have left up to 2 s before.
	require.Less(t, s.Trusted().Sub(c.now), Grace-2*time.Second)
	require.True(t, s.Usable(c.now.Add(2*time.Second)))
	require.False(t, s.Usable(s.Trusted().Add(-leastTrust/2)), "work would start only to be stopped")
}

func TestTrustCountsFromSending(t *testing.T) {
	c, f := newClient(t), newFake("a", follows)
	c.visit(f)
	sent := c.now
	c.pass(Trust)
	s := c.hear(f.report(sent), sent)
	require.ErrorIs(t, obstacle(s), ErrUnvouched)
	require.Less(t, s.Server.Trusted(), c.now)
}

func TestWhatVouches(t *testing.T) {
	const answer = Look
	for _, row := range []struct {
		name      string
		replicas  []string // Two are recorded.
		cluster   bool
		sentinels int
		deaf      bool
		witness   Task
	}{
		{name: "every replica follows", replicas: []string{follows, follows}, witness: answer},
		{name: "a lag of 1", replicas: []string{follows, "state=online,offset=100,lag=1"}, witness: answer},
		{name: "every replica follows, under sentinels", replicas: []string{follows, follows}, sentinels: 3, witness: answer},
		{name: "a cluster's node with no replica left", cluster: true, witness: answer},
		{name: "a replica is gone, under sentinels", replicas: []string{follows}, sentinels: 3, witness: Listen},
		{name: "sentinels that cannot be heard", replicas: []string{follows}, sentinels: 3, deaf: true, witness: Dial},
		{name: "a replica is gone", replicas: []string{follows}, witness: Dial},
		{name: "a lag of 2", replicas: []string{follows, silent}, witness: Dial},
		{name: "a replica is loading", replicas: []string{follows, loading}, witness: Dial},
		{name: "a replica waits for its copy", replicas: []string{follows, syncing}, witness: Dial},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, f := newClient(t), newFake("a", follows, follows)
			f.cluster, f.sentinels = row.cluster, row.sentinels
			s := c.visit(f).Server
			c.Deaf(s, row.deaf)
			c.pass(time.Minute)
			f.replicas, f.offset = row.replicas, 200

			if standing := c.ask(f); row.witness != answer {
				require.ErrorIs(t, obstacle(standing), ErrUnvouched)
				require.ErrorContains(t, obstacle(standing), recordKey, "an operator must be told what to do")
				require.Less(t, s.Trusted(), c.now)
				require.Len(t, c.due(row.witness), 1)
			} else {
				require.Empty(t, c.due(Dial))
			}
			switch row.witness {
			case Dial:
				c.Dialled(s, f.info(), c.now, c.now)
			case Listen:
				c.hello(s, "one", f.port, 0)
				c.hello(s, "two", f.port, 0)
			}
			require.NoError(t, obstacle(c.ask(f)))
			require.Greater(t, s.Trusted(), c.now.Add(2*time.Second))
		})
	}
}

// unvouched returns a server whose one replica has been gone for a minute.
func unvouched(t *testing.T, sentinels int) (*client, *fake, *Server) {
	c, f := newClient(t), newFake("a", follows)
	f.sentinels = sentinels
	c.visit(f)
	c.pass(time.Minute)
	f.replicas = nil
	return c, f, c.ask(f).Server
}

func TestADialThatLeadsElsewhere(t *testing.T) {
	for name, row := range map[string]struct{ info, shunned string }{
		"to another primary": {newFake("b").info(), "a"},
		"to a replica of it": {"role:slave\r\nmaster_replid:a\r\n", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c, f, s := unvouched(t, 0)
			c.Dialled(s, row.info, c.now, c.now)
			require.Equal(t, row.shunned, c.Brief(&c.site, c.now).Shunned)
			require.ErrorIs(t, obstacle(c.ask(f)), ErrUnvouched)
			require.Empty(t, c.Brief(&c.site, c.now.Add(shunFor)).Shunned)
		})
	}
}

func TestSentinels(t *testing.T) {
	const itself, replica = 7000, 7001
	type hello struct {
		sentinel    string
		port, epoch int
	}
	for _, row := range []struct {
		name    string
		hellos  []hello
		apart   time.Duration
		vouched bool
	}{
		{name: "a majority", hellos: []hello{{"one", itself, 0}, {"two", itself, 0}}, apart: time.Second, vouched: true},
		{name: "a minority, however often", hellos: []hello{{"one", itself, 0}, {"one", itself, 0}}},
		{name: "a majority, but never at one time", hellos: []hello{{"one", itself, 0}, {"two", itself, 0}}, apart: Trust},
		{name: "a majority for its replica", hellos: []hello{{"one", replica, 1}, {"two", replica, 1}}},
		{name: "a majority that has not heard of a failover", hellos: []hello{{"one", replica, 1}, {"two", itself, 0}, {"three", itself, 0}}},
		{name: "a majority over two configurations", hellos: []hello{{"one", itself, 0}, {"two", itself, 1}}},
		{name: "a majority after a failover back to it", hellos: []hello{{"one", replica, 1}, {"one", itself, 2}, {"two", itself, 2}}, vouched: true},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, _, s := unvouched(t, 3)
			first := c.now.Add(row.apart)
			for _, h := range row.hellos {
				c.pass(row.apart)
				c.hello(s, h.sentinel, h.port, h.epoch)
			}
			require.Equal(t, row.vouched, s.Usable(c.now))
			require.Less(t, s.Trusted(), first.Add(Trust), "the oldest of the majority is what counts")
		})
	}
}

func TestOnlyAGraceOfItsOwnPromotionVouches(t *testing.T) {
	t.Run("promoted", func(t *testing.T) {
		c, old := newClient(t), newFake("a", follows)
		c.visit(old)
		s := c.visit(old.promote("b"))
		require.ErrorIs(t, obstacle(s), ErrGrace)
		require.Greater(t, s.Server.Trusted(), c.now)
	})
	t.Run("given a grace for another reason", func(t *testing.T) {
		c, f, _ := unvouched(t, 0)
		f.graceEnd = c.now.Add(Grace)
		s := c.ask(f)
		require.ErrorIs(t, obstacle(s), ErrGrace)
		require.Less(t, s.Server.Trusted(), c.now)
	})
}

func TestDurability(t *testing.T) {
	const has = "state=online,offset=200,lag=0"
	for _, row := range []struct {
		name     string
		replicas []string // Two are recorded.
		durable  bool
	}{
		{"both have the write", []string{has, has}, true},
		{"one has it, and has gone silent", []string{has, "state=online,offset=200,lag=9"}, true},
		{"one is a byte behind", []string{has, "state=online,offset=199,lag=0"}, false},
		{"one is gone", []string{has}, false},
		{"one is loading", []string{has, loading}, false},
		{"a third is loading", []string{has, has, loading}, false},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, f := newClient(t), newFake("a", follows, follows)
			c.visit(f)
			c.pass(time.Second)
			write := c.ask(f) // A report is made before the writes of its call.
			require.LessOrEqual(t, write.Server.Durable(), write.At)

			c.pass(lookEvery)
			require.Len(t, c.due(Look), 1)
			f.offset = 200
			c.ask(f)
			c.pass(lookEvery)
			f.offset, f.replicas = 300, row.replicas
			c.ask(f)
			require.Equal(t, row.durable, write.At < write.Server.Durable())
		})
	}
}

func TestALoneServerNeedsNothing(t *testing.T) {
	c, f := newClient(t), newFake("a")
	s := c.visit(f)
	require.NoError(t, obstacle(s))
	require.Equal(t, clock.Never, s.Server.Durable())
	require.Empty(t, f.record)
	chores, next := c.Chores(c.now)
	require.Empty(t, chores)
	require.Equal(t, clock.Never, next)
}

func TestAReplicaThatLeftUnrecordedCounts(t *testing.T) {
	c, f := newClient(t), newFake("a")
	f.backlog = true
	s := c.visit(f)
	require.Equal(t, 1, s.Recorded)
	require.ErrorIs(t, obstacle(s), ErrUnvouched)
}

func TestForgetting(t *testing.T) {
	for _, row := range []struct {
		name      string
		lasts     time.Duration
		witnessed func(elapsed time.Duration) bool
		returns   time.Duration // The replica is back for a moment then.
		recorded  int
	}{
		{name: "vouched for all the while", lasts: forgetAfter + 5*time.Second, recorded: 0},
		{name: "not for long enough", lasts: forgetAfter - 5*time.Second, recorded: 1},
		{name: "never vouched for", lasts: 3 * forgetAfter, witnessed: func(time.Duration) bool { return false }, recorded: 1},
		{name: "with a gap", lasts: forgetAfter + time.Minute, witnessed: func(d time.Duration) bool { return d/time.Minute != 2 }, recorded: 1},
		{name: "the replica was back in between", lasts: forgetAfter + time.Minute, returns: 2 * time.Minute, recorded: 1},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, f := newClient(t), newFake("a", follows)
			s := c.visit(f)
			for elapsed := time.Second; elapsed < row.lasts; elapsed += time.Second {
				if f.replicas = nil; elapsed == row.returns {
					f.replicas = []string{follows}
				}
				if c.pass(time.Second); row.witnessed == nil || row.witnessed(elapsed) {
					c.Dialled(s.Server, f.info(), c.now, c.now)
				}
				s = c.visit(f)
			}
			require.Equal(t, row.recorded, s.Recorded)
			require.Equal(t, row.recorded, c.another().visit(f).Recorded, "the record tells other clients")
			require.Equal(t, row.recorded == 0, s.Server.Durable() == clock.Never)
		})
	}
}

// Something has been missing for almost long enough when a failover begins.
func TestOnlyWhatWasMissingAllTheWhileIsForgotten(t *testing.T) {
	type present struct {
		replicas  []string
		sentinels int
	}
	one, two := []string{follows}, []string{follows, follows}
	for name, row := range map[string]struct{ first, long, lately present }{
		"a sentinel, and then the replica":  {present{one, 3}, present{one, 2}, present{nil, 2}},
		"a replica, and then the other":     {present{two, 3}, present{one, 3}, present{nil, 3}},
		"a replica, and then the sentinels": {present{two, 3}, present{one, 3}, present{one, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			c, f := newClient(t), newFake("a", row.first.replicas...)
			f.sentinels = row.first.sentinels
			s := c.visit(f).Server
			f.replicas, f.sentinels = row.long.replicas, row.long.sentinels
			for range (forgetAfter - time.Second) / time.Second {
				c.visit(f)
				c.hello(s, "one", f.port, 0)
				c.hello(s, "two", f.port, 0)
				c.pass(time.Second - 2*time.Millisecond)
			}
			f.replicas, f.sentinels = row.lately.replicas, row.lately.sentinels
			c.pass(2 * time.Second)
			c.visit(f)
			record := parseRecord(f.record)
			require.Equal(t, len(row.long.replicas), record.Replicas)
			require.Equal(t, row.long.sentinels, record.Sentinels)
		})
	}
}
