package primary

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// HelloChannel is where each sentinel says, every 2 s, which server it takes for the primary.
const HelloChannel = "__sentinel__:hello"

// hellos is what a server's sentinels have said in the latest configuration.
type hellos struct {
	epoch int64
	addr  string                   // The primary that they name.
	heard map[string]clock.Instant // When each last did so, by its run id.
	last  clock.Instant            // When any of them did.
	// A majority has named addr from since until latest.
	since, latest clock.Instant
	// vouchedBy is the address under which they have vouched for this server.
	vouchedBy string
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
	// That sentinel has not heard of a failover yet, unless they have all been set up anew.
	if epoch < h.epoch && at.Sub(h.last) < time.Minute {
		return
	}
	if epoch != h.epoch || named != h.addr {
		*h = hellos{epoch: epoch, addr: named, heard: map[string]clock.Instant{}, vouchedBy: h.vouchedBy}
	}
	h.heard[sentinel], h.last = at, at
	maps.DeleteFunc(h.heard, func(_ string, when clock.Instant) bool { return at.Sub(when) > Trust })
	times, majority := slices.Sorted(maps.Values(h.heard)), s.record.Sentinels/2+1
	if len(times) < majority {
		return
	}
	h.since, h.latest = cmp.Or(h.since, at), times[len(times)-majority]
	if s.answersTo(named) {
		s.vouch(h.latest)
		if !s.promoted { // Just after a promotion, they still name its predecessor.
			h.vouchedBy = named
		}
	}
}

// certainName returns the address that the sentinels name, if it must be this server's
// own: its replicas have all followed it since, so none of them had been promoted.
func (s *Server) certainName(now clock.Instant) string {
	h := &s.hellos
	if h.since == 0 || now.Sub(h.since) < Trust || now.Sub(h.latest) > Trust || s.record.Replicas == 0 || s.lacksReplica() ||
		slices.Contains(s.record.Addrs, h.addr) {
		return ""
	}
	return h.addr
}

// answersTo reports whether sentinels mean this server by that address. A server does
// not know how others address it, so its Record learns that while all is well. Until
// then the address must have its port, and must not be another server's in its Record.
func (s *Server) answersTo(addr string) bool {
	if own := cmp.Or(s.record.Named, s.hellos.vouchedBy); own != "" {
		return addr == own
	}
	_, port, _ := net.SplitHostPort(addr)
	// A promoted server that knows whom it has replaced may be behind a mapped port.
	return (port == s.port || s.promoted && len(s.record.Addrs) > 0) && !slices.Contains(s.record.Addrs, addr)
}
