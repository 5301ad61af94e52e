package primary

import (
	"net"
	"slices"
	"strings"

	"github.com/leasehold/leasehold/internal/clock"
)

// HelloChannel is where each sentinel says, every 2 s, which server it takes for the primary.
const HelloChannel = "__sentinel__:hello"

// hellos is what a server's sentinels have said in the latest configuration.
type hellos struct {
	epoch int64
	named map[string]clock.Instant // When each last named this server, by its run id.
}

// Hello takes in a sentinel's message that was published no earlier than at. An
// empty one only asks whether to go on listening, which is what Hello returns.
func (t *Tracker) Hello(s *Server, message string, at clock.Instant) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	// The fields are ip, port, run id, epoch, name, the primary's ip and port, config epoch.
	if f := strings.Split(message, ","); len(f) == 8 {
		s.hello(f[2], Address(f[5], f[6]), number(f[7]), at)
	}
	s.plan.listening = s.status == serving && s.record.Sentinels > 0
	return s.plan.listening
}

// Deaf takes in that listening to the server's sentinels is denied, or that it is
// allowed after all.
func (t *Tracker) Deaf(s *Server, deaf bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.plan.deaf = deaf
}

func (s *Server) hello(sentinel, named string, epoch int64, at clock.Instant) {
	h := &s.hellos
	if epoch < h.epoch {
		return // That sentinel has not heard of a failover yet.
	}
	if epoch > h.epoch || h.named == nil {
		h.epoch, h.named = epoch, map[string]clock.Instant{}
	}
	if !s.answersTo(named) {
		return
	}
	h.named[sentinel] = at
	var times []clock.Instant
	for other, when := range h.named {
		if at.Sub(when) > Trust {
			delete(h.named, other)
		} else {
			times = append(times, when)
		}
	}
	if majority := s.record.Sentinels/2 + 1; len(times) >= majority {
		slices.Sort(times)
		s.vouch(times[len(times)-majority])
	}
}

// answersTo reports whether sentinels mean this server by that address. A server
// does not know how others address it. But sentinels promote only the replicas that
// it has listed, so any other address is its own.
func (s *Server) answersTo(addr string) bool {
	if len(s.record.Addrs) == 0 && !s.promoted {
		// Its replicas left before any was recorded, so only the port can tell.
		_, port, _ := net.SplitHostPort(addr)
		return port == s.port
	}
	return !slices.Contains(s.record.Addrs, addr)
}
