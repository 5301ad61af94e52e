package primary

import (
	"cmp"
	"fmt"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// learn applies the rules to a report of a server that is serving.
func (s *Server) learn(x Exchange, r *Report, v view) {
	if s.route = x.Route; s.cluster && r.Key != "" {
		s.route = r.Key
	}
	// Reports overtake each other. An old one is still a sign, but says nothing new of the record.
	// Nor does one that may have run before a grace that is already known.
	stale := x.Sent < s.seen || r.GraceLeft <= 0 && x.Sent < s.graceSeen
	if s.sharded = !x.Site.single; !stale || s.view.id == "" {
		if v.id != s.view.id {
			s.marks = nil
		}
		s.seen, s.view = x.Sent, v
		if r.Details != "" || x.Counted {
			s.sentinels, s.counted = r.Sentinels, x.Sent
		}
		s.reconcile(r, v, x.Now)
	}
	s.record.Replicas = max(s.record.Replicas, v.connected)
	s.advance(v, x.Sent)

	switch {
	case v.following() >= s.record.Replicas:
		// A replica that still follows has not been promoted.
		s.vouch(x.Sent)
	case s.cluster:
		// A cluster's node stops serving before the others can replace it.
		s.vouch(x.Sent)
	case s.promoted && s.opened == "" && s.closed() && cmp.Or(s.graceEnd, s.met.Add(Grace)).Sub(x.Sent) >= Trust:
		// It has only just taken over, and its holders need trust before a witness can come.
		// That trust ends with its grace, and so before that of any server which replaces it.
		s.excuse(x.Sent)
	}
	s.publish()
}

// reconcile works out what the server's Record must be, and whether a grace must start.
func (s *Server) reconcile(r *Report, v view, now clock.Instant) {
	inGrace := s.graceEnd != 0
	if s.graceEnd = 0; r.GraceLeft > 0 {
		s.graceEnd = now.Add(r.GraceLeft)
		if !inGrace {
			s.graceSeen = now
		}
	}
	named := s.certainName(s.seen)
	sentinels := max(s.sentinels, 0)
	unchanged := r.Record == s.recordText && r.Key == s.recordKey && s.edit == nil && s.owes == nothing && s.opened == v.id
	if unchanged && (named == "" || named == s.record.Named) && s.record.covers(v, sentinels) && !s.forgets(v, sentinels, now) {
		return
	}
	s.recordKey, s.recordText = r.Key, r.Record
	if r.Key == "" {
		s.record, s.edit = s.record.with(v, sentinels), nil
		return
	}

	found := parseRecord(r.Record)
	want, grace := s.inherit(found, v)
	if s.owes == nextGrace && s.graceEnd == 0 || s.owes == oneGrace && !want.Graced {
		grace = StartGrace
	}
	if grace == StartGrace {
		want.Graced = true
	} else {
		s.owes = nothing
	}
	if s.forgets(v, sentinels, now) {
		want.Replicas, want.Sentinels, s.shortFrom = s.present.replicas, s.present.sentinels, 0
	}
	want.Named = cmp.Or(named, want.Named)
	s.record, s.edit = want.with(v, sentinels), nil

	// A server that has always been alone keeps nothing.
	needed := r.Record != "" || v.formerID != "" || s.record.Graced || s.record.Replicas > 0
	if text := s.record.String(); needed && text != r.Record || grace == StartGrace {
		s.edit = &Edit{Key: r.Key, From: r.Record, To: text, Grace: grace}
	}
	if !s.closed() {
		s.opened = v.id
	}
}

// inherit returns this server's Record, given the one that was found on it.
func (s *Server) inherit(found Record, v view) (Record, GraceChange) {
	own := Record{ID: v.id, RunID: s.runID}
	switch {
	case found.ID == v.id:
		return found, KeepGrace
	case found.RunID == s.runID && v.formerID == "": // Only its id has changed.
		if found.ID = v.id; v.hadReplica { // A first replica has come, and may have left to take over.
			found.Replicas = max(found.Replicas, 1)
		}
		return found, KeepGrace
	case s.opened == v.id || found.ID == "" && v.formerID == "":
		// It has had no record, or has lost it to a flush, an operator or a slot's migration.
		// If a replica has left unrecorded, it may have left to take over.
		if own.Graced = s.record.Graced && s.owes == nothing; v.hadReplica {
			own.Replicas = 1
		}
		return own, KeepGrace
	}

	// It has replaced another server, whose replicas and sentinels are now its own.
	own.Replicas, own.Sentinels = found.Replicas, found.Sentinels
	// Sentinels that name its predecessor do not mean it. Any other record may be one
	// that it wrote itself, before a restart or a spell as a replica.
	if s.promoted && found.ID == v.formerID && found.RunID != s.runID && found.Named != "" {
		own.Addrs = []string{found.Named}
	}
	switch {
	case !s.followed && v.formerID == "":
		own.Addrs = found.Addrs // It has restarted, and none of these is its own address.
	case v.formerID != "" && v.formerID == found.ID && s.graceEnd == 0:
		own.Former = found.RunID
	}
	return own, StartGrace
}

// forgets reports whether a replica or a sentinel has been missing for long enough.
// One that has left since then may have left in a failover, so it still counts as present.
func (s *Server) forgets(v view, sentinels int, now clock.Instant) bool {
	switch {
	case v.connected >= s.record.Replicas && sentinels >= s.record.Sentinels, now.Sub(s.vouched) > 2*Trust:
		s.shortFrom = 0
	case s.shortFrom == 0:
		s.shortFrom, s.present = now, headcount{}
	}
	s.present = headcount{max(s.present.replicas, v.connected), max(s.present.sentinels, sentinels)}
	return s.shortFrom != 0 && now.Sub(s.shortFrom) >= forgetAfter
}

// deferral says why a grant that is answered now does not count, or returns nil.
// withheld is set if the script granted nothing.
func (s *Server) deferral(withheld bool, now clock.Instant) *Deferral {
	const soon = 5 * time.Millisecond
	switch {
	case s.graceEnd != 0 && s.mayBeLossless():
		return InGrace(min(s.graceEnd, now.Add(s.graceStep(now))))
	case s.graceEnd != 0:
		return InGrace(s.graceEnd.Add(time.Millisecond))
	case withheld || s.closed(): // Its record is about to be written.
		return InGrace(now.Add(soon))
	case s.Usable(now):
		s.plan.unvouched = 0
		return nil
	}
	if s.plan.unvouched == 0 {
		s.plan.unvouched = now
	}
	missing := "a new connection to its address does not lead to it"
	if s.listens() {
		missing = "no majority of its sentinels names it"
	}
	return &Deferral{
		Err: fmt.Errorf("%w: a replica is away, and %s; lead the client to the primary, or bring the replica back, "+
			"or delete the key %q if what is missing is gone for good", ErrUnvouched, missing, s.recordKey),
		RetryAt: now.Add(min(max(now.Sub(s.plan.unvouched)/4, soon), clock.Grid)),
		Limit:   Trust,
	}
}

// InGrace is the Deferral of a server that grants nothing before retryAt.
func InGrace(retryAt clock.Instant) *Deferral {
	return &Deferral{Err: ErrGrace, RetryAt: retryAt, Limit: 3 * Grace}
}

// mayBeLossless reports whether the grace can end early, if the former primary is
// found to have had nothing that this one lacks.
func (s *Server) mayBeLossless() bool { return s.cluster && s.graceEnd != 0 && s.record.Former != "" }

// graceStep is the pause between looks for that. It grows as the grace goes on.
func (s *Server) graceStep(now clock.Instant) time.Duration {
	return min(max((Grace-s.graceEnd.Sub(now))/4, 10*time.Millisecond), lookEvery)
}
