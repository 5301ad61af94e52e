// Package embedded runs an in-process Redis whose TTLs follow time.Now.
package embedded

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/server"
)

// idleTick bounds how stale the clock gets for direct reads of the Miniredis.
const idleTick = 5 * time.Millisecond

// Server is a miniredis, on a loopback port or in memory.
//
// Its clock is set to time.Now as each command arrives, so a TTL never
// counts from before the command that set it. The clock stands still during a
// script, so that, as in Redis, no key expires halfway through one.
type Server struct {
	mini    *miniredis.Miniredis
	addr    string
	clients sync.Map   // the *server.Peer of each open connection
	ticking sync.Mutex // keeps the clock from being set backwards
	stop    chan struct{}
	once    sync.Once
	wg      sync.WaitGroup
}

// Start starts an empty server on a free loopback port.
func Start() (*Server, error) {
	mini, err := miniredis.Run()
	if err != nil {
		return nil, fmt.Errorf("start the embedded Redis: %w", err)
	}
	s := newServer(mini)
	s.addr = mini.Addr()
	s.wg.Go(s.tickWhileIdle)
	return s, nil
}

// StartInMemory starts an empty server that has no socket, and is reached by a
// [Link]. It does nothing between commands, so in a testing/synctest bubble it
// follows the bubble's clock, and idle time costs nothing.
func StartInMemory() (*Server, error) {
	mini := miniredis.NewMiniRedis()
	first, err := mini.Dial() // starts it without a listener
	if err != nil {
		return nil, fmt.Errorf("start the embedded Redis: %w", err)
	}
	s := newServer(mini)
	// The address only tells a quorum's servers apart, and has no port to dial. It
	// is not a name, since go-redis would look that up, which a bubble does not allow.
	n := inMemory.Add(1)
	s.addr = fmt.Sprintf("127.%d.%d.%d:0", byte(n>>16), byte(n>>8), byte(n))
	return s, first.Close()
}

// inMemory counts the servers that StartInMemory has started.
var inMemory atomic.Uint32

func newServer(mini *miniredis.Miniredis) *Server {
	s := &Server{mini: mini, stop: make(chan struct{})}
	s.tick()
	mini.ClockTTL(true)
	mini.Server().SetPreHook(s.beforeCommand)
	return s
}

// Addr returns the server's host and port.
func (s *Server) Addr() string { return s.addr }

// URL returns the server's redis:// URL.
func (s *Server) URL() string { return "redis://" + s.addr }

// Miniredis gives direct access to the data. Its SetError and Restart remove
// the hook that keeps TTLs exact; make outages with a Link or a faultlink instead.
func (s *Server) Miniredis() *miniredis.Miniredis {
	s.tick()
	return s.mini
}

// Close stops the server and its goroutines. It may be called again.
func (s *Server) Close() {
	s.once.Do(func() {
		close(s.stop)
		s.wg.Wait()
		s.mini.Close()
	})
}

// beforeCommand also sees the calls of a script, which hold miniredis's lock
// and must not tick. Each of those comes on a new peer that already has a Ctx;
// a connection's peer has none until its first command.
func (s *Server) beforeCommand(peer *server.Peer, _ string, _ ...string) (handled bool) {
	if _, known := s.clients.Load(peer); !known {
		if peer.Ctx != nil {
			return false
		}
		s.clients.Store(peer, nil)
		peer.OnDisconnect(func() { s.clients.Delete(peer) })
	}
	s.tick()
	return false
}

func (s *Server) tick() {
	s.ticking.Lock()
	defer s.ticking.Unlock()
	s.mini.SetTime(time.Now())
}

func (s *Server) tickWhileIdle() {
	ticker := time.NewTicker(idleTick)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			s.tick()
		case <-s.stop:
			return
		}
	}
}
