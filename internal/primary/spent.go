package primary

import (
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// Spent is time that a server has been seen in trouble. It is only for metrics.
type Spent struct{ Grace, NoReplica time.Duration }

func (s *Server) lacksReplica() bool { return s.view.following() < s.record.Replicas }

// spend counts the time since the last report to the state which that one showed.
func (s *Server) spend(now clock.Instant) {
	if s.graceEnd != 0 {
		s.spent.Grace += max(min(now, s.graceEnd).Sub(s.seen), 0)
	}
	// After a longer pause, nobody knows what the replicas did meanwhile.
	if pause := now.Sub(s.seen); s.lacksReplica() && pause > 0 && pause < Trust {
		s.spent.NoReplica += pause
	}
}

// flush returns what has been counted, once that is a second or the trouble is over.
func (s *Server) flush() (spent Spent) {
	if s.spent.Grace+s.spent.NoReplica >= time.Second || s.graceEnd == 0 && !s.lacksReplica() {
		spent, s.spent = s.spent, Spent{}
	}
	return spent
}
