package sender

import (
	"errors"
	"sync"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// A command that was denied is tried again after this long.
	deniedFor = 5 * time.Second
	// With the rules turned off, the server is still identified this often.
	identifyEvery = 100 * time.Millisecond
)

// A guard asks a lane's script calls for reports on their server, and has the
// Tracker turn those into standings.
type guard struct {
	lane *lane
	site primary.Site

	mu      sync.Mutex // It guards the rest.
	id      string     // The replication id that last answered.
	askAt   clock.Instant
	useless bool // The latest report was of no use.
	told    primary.Brief
	text    any // The Brief in told, encoded as an argument.
}

// A guardPlan is what one batch asks about its server.
type guardPlan struct {
	mode       wire.Mode // It goes with every call.
	report     wire.Mode // It goes with each call that reports, and is 0 if none does.
	unreported wire.Mode // It goes with each call that relies on another's report.
	brief      any
	wrote      bool
	assumed    primary.Standing // It stands in if there is no report.
}

func (g *guard) plan(n need, now clock.Instant) guardPlan {
	cfg := &g.lane.sender.cfg
	g.mu.Lock()
	defer g.mu.Unlock()
	p := guardPlan{wrote: n.write, assumed: primary.Standing{ID: g.id}}
	if g.useless {
		p.mode = wire.NoInfo
	}
	switch {
	case now < g.askAt:
		return p
	case cfg.Replicas == 0 || g.useless:
		p.report = wire.Identify
		return p
	}
	brief := cfg.Tracker.Brief(&g.site, now)
	if brief.Alone && !n.report {
		return p
	}
	if p.report = wire.Guard; brief.Count {
		p.report |= wire.Count
	}
	if brief.Closed {
		p.unreported = wire.Closed
	}
	if g.text == nil || brief.Known != g.told.Known || brief.Shunned != g.told.Shunned || brief.Key != g.told.Key {
		g.told, g.text = brief, brief.Known+" "+brief.Shunned+" "+brief.Key
	}
	p.brief = g.text
	return p
}

// observe returns the standing of the server that has answered a call with this report.
func (g *guard) observe(b *batch, c call, value any, now clock.Instant) primary.Standing {
	cfg, report := &g.lane.sender.cfg, readReport(value)
	var (
		standing primary.Standing
		events   primary.Events
		err      error
	)
	if c.mode&wire.Guard != 0 {
		x := primary.Exchange{Site: &g.site, Wrote: b.guard.wrote, Counted: c.mode&wire.Count != 0, Sent: b.sent, Now: now}
		if len(c.ops) > 0 {
			x.Route = c.ops[0].Outgoing().Key
		} else { // This call comes first, so no operation has been reused yet.
			x.Route = b.ops[0].Outgoing().Key
		}
		standing, events, err = cfg.Tracker.Observe(x, &report)
	} else if standing.ID, err = report.ID(); err == nil && cfg.Replicas != 0 {
		// Reports are of use again. What was answered without the rules is asked anew.
		standing = primary.Standing{Err: errors.New("INFO has only just been allowed")}
	}
	if err != nil {
		if standing = (primary.Standing{}); report.Closed {
			standing.Deferral = primary.InGrace(now)
		}
	}

	replaced := g.note(standing.ID, err, now) && cfg.Replicas == 0 && b.scope != sharded
	g.lane.acks.learn(standing, err != nil && !errors.Is(err, primary.ErrAlone))
	if err != nil && !errors.Is(err, primary.ErrAlone) && cfg.Replicas == AutoReplicas {
		cfg.Warn("INFO is denied or of no use, so a new primary gets no grace: a failover or a restart can "+
			"give a lock two holders, unless a replica has acknowledged it; allow INFO, or set WithReplicas", err)
	}
	if events.Replaced = events.Replaced || replaced; events.Replaced {
		g.lane.doubt() // It may be another shard that has answered.
	}
	if events != (primary.Events{}) {
		cfg.Notify(events)
	}
	return standing
}

// note takes in who has answered, and reports whether that has changed.
func (g *guard) note(id string, useless error, now clock.Instant) (changed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	changed = id != "" && g.id != "" && id != g.id
	switch g.id, g.useless = id, useless != nil; {
	case g.useless:
		g.askAt = now.Add(deniedFor)
	case g.lane.sender.cfg.Replicas == 0:
		g.askAt = now.Add(identifyEvery)
	}
	return changed
}

// readReport reads what observe returns in lua/primary.lua.
func readReport(value any) primary.Report {
	f, _ := value.([]any)
	r := wire.Fields(f)
	return primary.Report{
		Denied: r.Text(0), Info: r.Text(1), Closed: r.Number(2) == 1, Key: r.Text(3), Record: r.Text(4),
		GraceLeft: clock.Millis(r.Number(5)), Sentinels: int(r.Number(6)), Details: r.Text(7),
	}
}
