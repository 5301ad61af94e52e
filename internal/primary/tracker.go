package primary

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// A Tracker knows the servers of one deployment. It is safe for concurrent use.
type Tracker struct {
	mu      sync.Mutex
	servers map[string]*Server // They are kept by replication id, of which one may have had several.
	tending bool               // Chores has asked to be called again.
}

// NewTracker returns a Tracker that knows no server.
func NewTracker() *Tracker { return &Tracker{servers: map[string]*Server{}} }

// A Site is one address, with the servers that have answered there. The zero Site
// has seen none. It is guarded by its Tracker.
type Site struct {
	// single is set while the address is known to lead to one data set. Otherwise
	// another server's answer may be another shard's, and is no failover.
	single  bool
	current *Server       // The server that answered last, unless that is deposed.
	met     []*Server     // The servers that have answered lately.
	since   clock.Instant // When the first did.
}

// A Standing says how far one answer can be believed.
type Standing struct {
	// Server is nil if nothing is known of it, and ID is then empty.
	Server *Server
	ID     string
	// At is when the answer was taken in. It is durable once Server.Durable is later.
	At clock.Instant
	// Err is set if nothing in the answer counts.
	Err error
	// Deferral is set if a grant in the answer does not count yet.
	Deferral *Deferral
	// Recorded is how many replicas make a write durable, and Following is how many
	// can be expected to acknowledge one now.
	Recorded, Following int
}

// A Deferral says why a server cannot grant now, although it soon should.
type Deferral struct {
	Err     error
	RetryAt clock.Instant
	// Limit is how long a caller should put up with it.
	Limit time.Duration
}

// Events are what the caller of Observe has to act on.
type Events struct {
	// Replaced is set if holds and subscriptions may be with a server that is gone.
	Replaced bool
	// Chores is set if Chores is to be called now.
	Chores bool
	// Met is the Report's Details, if the server is new.
	Met string
	// Spent is time that has not been reported before.
	Spent Spent
}

// ErrUnreadable means that a Report is of no use to the rules.
var ErrUnreadable = errors.New("INFO replication is not in the form that Redis gives it")

// ErrAlone means that a Report is of no use, and shows no replicas either.
var ErrAlone = errors.New("the server has no replication")

// An Exchange is one script call, as the Tracker needs to know it.
type Exchange struct {
	Site *Site
	// Route is a key that the call was routed by.
	Route string
	// Wrote is set if the call had a write that must outlast a failover.
	Wrote bool
	// Counted is set if the call was asked to count the sentinels.
	Counted   bool
	Sent, Now clock.Instant
}

// Observe takes in a Report. The error says why the rules cannot work on this server.
func (t *Tracker) Observe(x Exchange, r *Report) (Standing, Events, error) {
	v, err := r.view()
	t.mu.Lock()
	defer t.mu.Unlock()
	// One odd line must not turn off the rules for a server on which they have worked, or
	// for its successor. That replica then counts as one that does not follow.
	known := v.id != "" && (t.servers[v.id] != nil || t.servers[v.formerID] != nil)
	if err != nil && (!errors.Is(err, ErrUnreadable) || !known || v.offset < 0) {
		return Standing{}, Events{}, err
	}
	var events Events
	s := t.identify(x, r, v, &events)
	switch {
	case s == nil:
		return Standing{Err: errors.New("the server has changed")}, events, nil
	case s.status != serving:
		s.plan.shunUntil = x.Now.Add(shunFor)
		return Standing{Err: ErrDeposed}, events, nil
	case r.Key == "" && !s.cluster: // A cluster's node has no key before it has a slot.
		return Standing{}, events, errors.New("the key of the server's record is denied")
	}

	edit := s.edit
	s.spend(x.Sent)
	s.learn(x, r, v)
	events.Spent = s.flush()
	standing := Standing{Server: s, ID: v.id, At: x.Now, Recorded: s.record.Replicas, Following: v.following()}
	standing.Deferral = s.deferral(r.Closed, x.Now)
	if x.Wrote && s.Durable() != clock.Never {
		s.wrote = x.Now
	}
	urgent := s.edit != nil && (edit == nil || *edit != *s.edit)
	if urgent {
		s.plan.write = 0
	}
	unwitnessed := s.dials() && !s.closed() && !s.Usable(x.Now) && s.plan.dial <= x.Now
	events.Chores = events.Replaced || urgent || s.busy() && (unwitnessed || !t.tending)
	t.tending = t.tending || events.Chores
	return standing, events, nil
}

func (r *Report) view() (view, error) {
	v, understood := parseView(r.Info)
	switch {
	case understood:
		return v, nil
	case r.Denied != "" && !strings.Contains(r.Denied, "section"):
		return v, errors.New(r.Denied)
	case v.connected <= 0:
		return v, ErrAlone
	}
	return v, ErrUnreadable
}

// startedWithin reports whether the server has certainly been up for less than d.
// Its uptime is a difference of whole seconds.
func (r *Report) startedWithin(d time.Duration) bool {
	seconds := number(Field(r.Details, "uptime_in_seconds"))
	return seconds >= 0 && time.Duration(seconds+1)*time.Second <= d
}

// ID returns the replication id in the Report, for a client that applies no rule.
func (r *Report) ID() (string, error) {
	v, err := r.view()
	return v.id, err
}

// identify finds or makes the Server that has answered, and works out what its
// answering there means for the others. It returns nil if the Report lacks the details.
func (t *Tracker) identify(x Exchange, r *Report, v view, events *Events) *Server {
	s, site := t.servers[v.id], x.Site
	if s != nil && s.status != serving {
		if !s.restored(site, r, v, x.Sent) {
			site.remember(s)
			s.seen, s.view = x.Sent, v
			return s
		}
		// It starts afresh, since its rival may have granted locks meanwhile.
		s = &Server{identity: s.identity, owes: nextGrace}
		t.servers[v.id] = s
	}
	if s == nil || s.runID == "" {
		if r.Details == "" {
			return nil
		}
		s = t.meet(s, r.Details, v, x.Now, events)
	}

	stranger := !slices.Contains(site.met, s)
	switch previous := site.current; {
	case previous == nil:
		site.since = x.Now
	case previous == s:
	case site.single:
		// The address leads elsewhere. What the server before it granted may be unknown here.
		previous.depose(displaced, x.Now)
		s.owes, events.Replaced = max(s.owes, oneGrace), true
	case stranger && r.startedWithin(x.Now.Sub(site.since)):
		// It is a shard that has started since this client first came here.
		s.owes, events.Replaced = max(s.owes, oneGrace), true
	}
	site.current = s
	site.remember(s)
	return s
}

// meet takes in a replication id that is new. s is nil, or has no identity yet.
func (t *Tracker) meet(s *Server, details string, v view, now clock.Instant, events *Events) *Server {
	maps.DeleteFunc(t.servers, func(_ string, other *Server) bool { return now.Sub(max(other.seen, other.deposedAt)) > 24*time.Hour })
	id := identity{
		runID: Field(details, "run_id"), port: Field(details, "tcp_port"), cluster: Field(details, "cluster_enabled") == "1",
		// A restart from a snapshot leaves a former id too, but no trace of having followed.
		followed: Field(details, "total_net_repl_input_bytes") != "0",
	}
	id.promoted = id.followed && v.formerID != ""
	if id.runID == "" {
		id.runID = v.id
	}
	// The id also changes when a first replica attaches, and when the backlog is freed.
	for _, other := range t.servers {
		if s == nil && other.runID == id.runID && other.status == serving && v.formerID == "" {
			t.servers[v.id] = other
			return other
		}
	}
	if s == nil {
		s = &Server{}
	}
	s.identity, s.met, t.servers[v.id], events.Met = id, now, s, details

	if v.formerID != "" {
		former := t.servers[v.formerID]
		if former == nil {
			former = &Server{} // A connection may yet lead to it.
			t.servers[v.formerID] = former
		}
		events.Replaced = former.runID != ""
		former.depose(succeeded, now)
	}
	return s
}

// restored reports whether a deposed server has shown that it is the primary after
// all, as it is when a failover has been called off.
func (s *Server) restored(site *Site, r *Report, v view, sent clock.Instant) bool {
	if sent.Sub(s.deposedAt) < Grace {
		return false
	}
	if s.status == succeeded {
		// All its replicas follow it again, so none of them is a primary.
		return v.following() >= max(parseRecord(r.Record).Replicas, s.record.Replicas, 1)
	}
	return !site.single || site.current == nil || sent.Sub(site.current.seen) > Grace
}

func (site *Site) remember(s *Server) {
	const most = 256
	if !slices.Contains(site.met, s) {
		site.met = append(site.met[max(len(site.met)-most, 0):], s)
	}
}

// Prove says whether the site's address has been shown to lead to one data set.
func (t *Tracker) Prove(site *Site, single bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	site.single = single
}

// A Brief is what a script call is told about the servers that it may meet.
type Brief struct {
	// Known lists the replication ids whose details are not needed. Shunned lists
	// those that must drop the connection instead of answering.
	Known, Shunned string
	// Key is where the Record was last found.
	Key string
	// Closed is set if the server is known to grant nothing now.
	Closed bool
	// Count asks for the number of sentinels.
	Count bool
	// Alone is set if the server was alone a moment ago, so that a release needs no Report.
	Alone bool
}

// Brief returns what a call that is sent to the site now is to be told.
func (t *Tracker) Brief(site *Site, now clock.Instant) (b Brief) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range site.met {
		switch {
		case now < s.plan.shunUntil:
			b.Shunned += s.view.id
		case s.status == serving && t.servers[s.view.id] == s: // One that has been forgotten must be met anew.
			b.Known += s.view.id
		}
	}
	if s := site.current; s != nil {
		b.Key, b.Closed = s.recordKey, s.closed()
		b.Count = s.record.Replicas > 0 && now.Sub(s.counted) > time.Second
		b.Alone = site.single && !b.Closed && s.Durable() == clock.Never && now.Sub(s.seen) < time.Second
	}
	return b
}
