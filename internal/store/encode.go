package store

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

// The modes of a script call.
const (
	modeProbe     = 1 // report on replication
	modeCrowded   = 2 // leave the records of plain grants for later
	modeProbePast = 3 // report, and say how long a replica has been missing
)

// traffic tells when records are worth saving: in a batch of 16 operations, or
// after 256 that came at more than 5,000 a second.
type traffic struct{ busyUntil atomic.Int64 }

func (t *traffic) heavy(now clock.Instant, batch int) bool {
	const each, burst = 200 * time.Microsecond, 256
	// This is a leaky bucket. Races between senders only blur it.
	level := max(clock.Instant(t.busyUntil.Load()).Sub(now), 0) + time.Duration(batch)*each
	t.busyUntil.Store(int64(now.Add(min(level, 2*burst*each))))
	return level >= burst*each || batch >= 16
}

// encode writes a script call as lua/dispatch.lua reads it.
func (s *Server) encode(args []any, batch []*request, probe sender.Probe, split bool) []any {
	// On a cluster, a second key that never exists makes Redis refuse the call
	// while the slot migrates, when the lock's keys may be on two nodes.
	if first := batch[0]; split && !first.Verb.OneKey {
		args = append(args, 2, first.Key, cmp.Or(first.Base, first.Key)+":-")
	} else {
		args = append(args, len(batch))
		for _, r := range batch {
			args = append(args, r.Key)
		}
	}
	now, mode := s.session.Clock.Now(), 0
	crowded := s.cfg.Bare && s.traffic.heavy(now, len(batch))
	switch {
	case probe == sender.ProbeNow:
		mode = modeProbe
	case probe == sender.ProbePast:
		mode = modeProbePast
	case crowded:
		mode = modeCrowded
	}
	args = append(args, mode, wire.Stamp(now), s.cfg.Prefix, s.session.process)

	type known struct {
		terms *wire.Terms
		text  any
	}
	recent := make([]known, 0, 8)
	for _, r := range batch {
		i := slices.IndexFunc(recent, func(seen known) bool { return *seen.terms == r.Terms })
		if i < 0 {
			i = min(len(recent), cap(recent)-1)
			recent = append(recent[:i], known{&r.Terms, r.Text()})
		}
		args = append(args, r.ID, recent[i].text)
	}
	return args
}
