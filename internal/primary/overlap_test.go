package primary

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A take is sent just after the write that starts a restarted server's grace, on
// another connection. It runs before that write, and is answered after it.
func TestAGrantFromJustBeforeTheGraceDoesNotCount(t *testing.T) {
	c := newClient(t)
	c.visit(newFake("a"))
	f := c.restart("b")
	c.ask(f)
	write, writeSent := c.due(Write)[0], c.now
	c.pass(time.Millisecond)
	take, takeSent := f.report(c.now), c.now
	f.apply(write.Edit, c.now)
	c.pass(time.Millisecond)
	require.ErrorIs(t, obstacle(c.hear(f.report(c.now), writeSent)), ErrGrace)
	require.ErrorIs(t, obstacle(c.hear(take, takeSent)), ErrGrace)
}

// The sentinels replace a server by its replica, and then that one by a server that
// the first has never listed. A client is still connected to the first.
func TestSentinelsThatNameALaterPrimaryDoNotVouch(t *testing.T) {
	const itself, itsReplica, stranger = 7000, 7001, 7002
	for name, ports := range map[string][]int{
		"the client hears of both failovers":  {itself, itsReplica, stranger},
		"it is cut off during the first":      {itself, stranger},
		"it only starts to listen after both": {stranger},
	} {
		t.Run(name, func(t *testing.T) {
			c, f, s := unvouched(t, 3)
			for _, port := range ports {
				c.pass(Grace)
				c.hello(s, "one", port, port-itself)
				c.hello(s, "two", port, port-itself)
			}
			require.Error(t, obstacle(c.ask(f)))
		})
	}
}

// A server has a record with no replicas, from a grace. Between two reports its first
// replica attaches, which changes its id, and leaves to take over.
func TestAReplicaThatLeftUnrecordedCountsAfterAGraceToo(t *testing.T) {
	c := newClient(t)
	c.visit(newFake("a"))
	f := c.restart("b")
	c.visit(f)
	c.pass(time.Minute)
	require.NoError(t, obstacle(c.visit(f)))
	c.pass(time.Minute)
	f.id, f.backlog = "c", true
	require.ErrorIs(t, obstacle(c.visit(f)), ErrUnvouched)
}

// The record has the replica's host name, and the sentinels name it by its address.
func TestAServerLearnsHowItsSentinelsNameIt(t *testing.T) {
	c, f := newClient(t), newFake("a", follows)
	f.sentinels = 3
	for s := c.visit(f).Server; c.now.Sub(s.hellos.since) <= Trust || s.hellos.since == 0; c.visit(f) {
		c.pass(time.Second)
		c.hello(s, "one", f.port, 0)
		c.hello(s, "two", f.port, 0)
	}
	require.Equal(t, "10.0.0.1:7000", parseRecord(f.record).Named)

	late := c.another()
	f.replicas = nil
	s := late.ask(f).Server
	for _, sentinel := range []string{"one", "two"} {
		late.Hello(s, "10.0.0.9,26379,"+sentinel+",1,main,10.0.0.2,7000,1", late.now)
	}
	require.ErrorIs(t, obstacle(late.ask(f)), ErrUnvouched)
}

func TestAServerThatWasForgottenIsMetAnew(t *testing.T) {
	c := newClient(t)
	c.visit(newFake("a"))
	c.pass(25 * time.Hour)
	_, _, err := c.Observe(Exchange{Site: &Site{}, Sent: c.now, Now: c.now}, newFake("b").report(c.now))
	require.NoError(t, err)
	require.Empty(t, c.Brief(&c.site, c.now).Known)
}

func TestAPromotedServerIsExcusedOnlyWithinItsGrace(t *testing.T) {
	c, old := newClient(t), newFake("a", follows)
	c.visit(old)
	f := old.promote("b")
	s := c.visit(f).Server
	c.pass(Grace - time.Second)
	c.ask(f)
	require.Less(t, s.Trusted(), f.graceEnd)
}

// Nobody came until the promoted server had freed its backlog, and forgotten its former id.
func TestAServerPromotedLongAgoDoesNotInheritItsOwnAddress(t *testing.T) {
	c, old := newClient(t), newFake("a", follows)
	c.visit(old)
	f, late := old.promote("b"), c.another()
	f.formerID = ""
	r := f.report(late.now)
	r.Details = strings.Replace(r.Details, "input_bytes:0", "input_bytes:9", 1)
	require.True(t, late.hear(r, late.now).Server.answersTo("10.0.0.1:7001"))
}

func TestAShardThatWasTakenForAFormerPrimaryServesAgain(t *testing.T) {
	c, first, second := newClient(t), newFake("a"), newFake("b")
	c.visit(first)
	c.visit(second)
	c.Prove(&c.site, false)
	for range 3 {
		c.pass(Grace)
		c.visit(second)
		c.visit(first)
	}
	require.NoError(t, obstacle(c.ask(first)))
}

func TestSentinelsThatNameItsPredecessorDoNotVouchForAPromotedServer(t *testing.T) {
	c, f := newClient(t), newFake("a", follows).promote("b")
	f.port, f.record = 7000, "a run-a  false 1 3 10.0.0.2:7000 =10.0.0.1:7000"
	s := c.visit(f).Server
	require.False(t, s.answersTo("10.0.0.1:7000"))
	require.True(t, s.answersTo("10.0.0.2:17000"), "its port may be mapped")
}

func TestSentinelsThatAreSetUpAnewAreHeard(t *testing.T) {
	c, f, s := unvouched(t, 3)
	c.hello(s, "old", f.port, 5)
	c.pass(time.Minute)
	c.hello(s, "one", f.port, 0)
	c.hello(s, "two", f.port, 0)
	require.NoError(t, obstacle(c.ask(f)))
}

func TestAPromotedServerWhoseGraceCannotBeWrittenIsNotExcusedForGood(t *testing.T) {
	c, old := newClient(t), newFake("a", follows)
	c.visit(old)
	f := old.promote("b")
	c.ask(f)
	c.pass(Grace)
	require.Less(t, c.ask(f).Server.Trusted(), c.now)
}

// The record that a server finds may be one that it wrote itself, with its own name in it.
func TestAServerDoesNotTakeItselfForItsPredecessor(t *testing.T) {
	for _, row := range []struct{ name, runID, formerID, input string }{
		{"it has restarted with its data, on Redis 6.2", "run-c", "", ""},
		{"it has failed back before any client met its successor", "run-a", "b", "total_net_repl_input_bytes:9"},
		{"it has restarted, and then failed back", "run-c", "b", "total_net_repl_input_bytes:9"},
		{"it was made a replica for a moment", "run-a", "a", "total_net_repl_input_bytes:9"},
	} {
		t.Run(row.name, func(t *testing.T) {
			c, f := newClient(t), newFake("c")
			f.formerID, f.record = row.formerID, "a run-a  false 1 3 10.0.0.1:7001 =10.0.0.1:7000"
			r := f.report(c.now)
			r.Details = "\nrun_id:" + row.runID + "\r\ntcp_port:7000\r\n" + row.input
			s := c.hear(r, c.now).Server
			f.apply(*s.edit, c.now)
			c.pass(Grace)
			c.hello(s, "one", f.port, 2)
			c.hello(s, "two", f.port, 2)
			require.NoError(t, obstacle(c.ask(f)))
		})
	}
}
