package primary

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/clock"
)

const recordKey = "leasehold-primary:{0}"

// The states of a replica, as INFO lists them.
const (
	follows = "state=online,offset=100,lag=0"
	loading = "state=online,offset=0,lag=0"
	silent  = "state=online,offset=100,lag=2"
	syncing = "state=wait_bgsave,offset=0,lag=0"
)

// A fake is a primary, as far as lua/primary.lua and lua/record.lua show it.
type fake struct {
	id, formerID, runID string
	port                int
	cluster             bool
	started             clock.Instant
	offset              int
	backlog             bool
	replicas            []string // The first is at port+1, and so on.
	sentinels           int

	record   string
	graceEnd clock.Instant
	graces   int // How many have been started.
}

// newFake returns a server that has been up for long.
func newFake(id string, replicas ...string) *fake {
	return &fake{id: id, runID: "run-" + id, port: 7000, offset: 100, backlog: len(replicas) > 0, replicas: replicas}
}

// promote returns the first replica as a primary. It has the record as it is now.
func (f *fake) promote(id string) *fake {
	next := newFake(id)
	next.formerID, next.port, next.cluster, next.backlog = f.id, f.port+1, f.cluster, true
	next.record, next.sentinels = f.record, f.sentinels
	return next
}

func digit(is bool) int {
	if is {
		return 1
	}
	return 0
}

func (f *fake) info() string {
	var b strings.Builder
	fmt.Fprintf(&b, "role:master\r\nconnected_slaves:%d\r\n", len(f.replicas))
	for i, state := range f.replicas {
		fmt.Fprintf(&b, "slave%d:ip=10.0.0.1,port=%d,%s\r\n", i, f.port+1+i, state)
	}
	fmt.Fprintf(&b, "master_replid:%s\r\nmaster_replid2:%s\r\nmaster_repl_offset:%d\r\nrepl_backlog_active:%d\r\n",
		f.id, cmp.Or(f.formerID, strings.Repeat("0", 40)), f.offset, digit(f.backlog))
	return b.String()
}

func (f *fake) report(now clock.Instant) *Report {
	left := max(f.graceEnd.Sub(now), 0)
	return &Report{
		Info: f.info(), Key: recordKey, Record: f.record, GraceLeft: left, Sentinels: f.sentinels,
		Closed: left > 0 || !strings.HasPrefix(f.record, f.id) && f.record+f.formerID != "",
		Details: fmt.Sprintf("\nrun_id:%s\r\ntcp_port:%d\r\nuptime_in_seconds:%d\r\ncluster_enabled:%d\r\ntotal_net_repl_input_bytes:%d\r\n",
			f.runID, f.port, now.Sub(f.started)/time.Second, digit(f.cluster), len(f.formerID)),
	}
}

func (f *fake) apply(e Edit, now clock.Instant) {
	if e.From != f.record || !strings.HasPrefix(e.To, f.id) {
		return
	}
	switch f.record = e.To; e.Grace {
	case StartGrace:
		f.graceEnd, f.graces = now.Add(Grace), f.graces+1
	case EndGrace:
		f.graceEnd = 0
	}
}

// A client is a Tracker with one address, and the time.
type client struct {
	*Tracker
	t      *testing.T
	site   Site
	now    clock.Instant
	events Events // They are those of the latest report.
}

// newClient returns a client whose address is known to lead to one data set.
func newClient(t *testing.T) *client {
	c := &client{Tracker: NewTracker(), t: t, now: clock.Instant(time.Hour)}
	c.Prove(&c.site, true)
	return c
}

// another returns a client that knows no server, at the same time.
func (c *client) another() *client {
	other := newClient(c.t)
	other.now = c.now
	return other
}

func (c *client) pass(d time.Duration) { c.now = c.now.Add(d) }

// hear takes in the report of a write that was sent at that time.
func (c *client) hear(r *Report, sent clock.Instant) (s Standing) {
	c.t.Helper()
	s, events, err := c.Observe(Exchange{Site: &c.site, Wrote: true, Sent: sent, Now: c.now}, r)
	require.NoError(c.t, err)
	c.events = events
	return s
}

// ask makes one call, which takes a millisecond.
func (c *client) ask(f *fake) Standing {
	c.t.Helper()
	sent := c.now
	c.pass(time.Millisecond)
	return c.hear(f.report(sent), sent)
}

// due returns the chores of one task that are due.
func (c *client) due(task Task) []Chore {
	chores, _ := c.Chores(c.now)
	return slices.DeleteFunc(chores, func(chore Chore) bool { return chore.Task != task })
}

// visit makes a call, writes the record if that is called for, and makes another.
func (c *client) visit(f *fake) Standing {
	c.t.Helper()
	if s := c.ask(f).Server; s != nil && s.edit != nil {
		f.apply(*s.edit, c.now)
	}
	return c.ask(f)
}

// hello has a sentinel name the server at that port.
func (c *client) hello(s *Server, sentinel string, port, epoch int) {
	c.Hello(s, fmt.Sprintf("10.0.0.9,26379,%s,%d,main,10.0.0.1,%d,%d", sentinel, epoch, port, epoch), c.now)
}

// obstacle returns why a grant in the answer does not count, or nil if it does.
func obstacle(s Standing) error {
	if s.Deferral != nil {
		return s.Deferral.Err
	}
	return s.Err
}
