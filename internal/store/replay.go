package store

import (
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// A page is dropped, or sent again, as a whole.
	pageBytes, pageTerms = 64 << 10, 64
	// maxPages keeps some 400,000 releases. A lock comes back if the new primary has its
	// grant and lacks its release. So a full log keeps the oldest pages, for a replica that
	// has stalled, and the newestPages, for one that has gone on following.
	maxPages, newestPages = 512, 64
)

// A releaseLog keeps releases until the replicas have them. After a failover they
// are sent again, or their locks would come back and keep others out for a lease.
type releaseLog struct {
	mu    sync.Mutex
	pages []*page // They are oldest first.
	open  map[*primary.Server]*page
	spare [][]byte
}

// A page has releases that one server has answered. It packs them into bytes, so
// that a busy client's log gives the garbage collector nothing to trace.
type page struct {
	server *primary.Server
	last   clock.Instant // When the newest was answered.
	terms  []wire.Terms
	data   []byte // Each release is the index of its terms, and its key and owner with their lengths.
}

// add keeps a release, and reports whether the log was empty.
func (l *releaseLog) add(s *primary.Standing, op *Op) (first bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first = len(l.pages) == 0
	p := l.open[s.Server]
	if p == nil || len(p.data)+len(op.Key)+len(op.ID)+16 > pageBytes || len(p.terms) == pageTerms {
		p = l.newPage(s.Server)
	}
	i := slices.Index(p.terms, op.Terms)
	if i < 0 {
		i, p.terms = len(p.terms), append(p.terms, op.Terms)
	}
	p.last, p.data = max(p.last, s.At), append(p.data, byte(i))
	for _, text := range [...]string{op.Key, op.ID} {
		p.data = append(binary.AppendUvarint(p.data, uint64(len(text))), text...)
	}
	return first
}

func (l *releaseLog) newPage(s *primary.Server) *page {
	if len(l.pages) >= maxPages {
		const i = maxPages - newestPages
		dropped := l.pages[i]
		if l.open[dropped.server] == dropped {
			delete(l.open, dropped.server)
		}
		l.pages, l.spare = slices.Delete(l.pages, i, i+1), append(l.spare, dropped.data)
	}
	p := &page{server: s}
	if n := len(l.spare); n > 0 {
		p.data, l.spare = l.spare[n-1][:0], l.spare[:n-1]
	}
	if l.open == nil {
		l.open = map[*primary.Server]*page{}
	}
	l.pages, l.open[s] = append(l.pages, p), p
	return p
}

// sweep drops the pages that the replicas have, and takes out those whose server has
// been abandoned. It also reports whether any are left.
func (l *releaseLog) sweep(abandoned func(*primary.Server) bool) (lost []*page, more bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spare = nil
	l.pages = slices.DeleteFunc(l.pages, func(p *page) bool {
		durable := p.last < p.server.Durable()
		switch {
		case durable:
			l.spare = append(l.spare, p.data)
		case abandoned(p.server):
			lost = append(lost, p)
		default:
			// A page that went on growing would never be durable as a whole.
			if l.open[p.server] == p && len(l.pages) < maxPages/8 {
				delete(l.open, p.server)
			}
			return false
		}
		if l.open[p.server] == p {
			delete(l.open, p.server)
		}
		return true
	})
	if len(l.pages) == 0 {
		l.spare = nil
	}
	return lost, len(l.pages) > 0
}

// replay sends the releases of pages again, one page after another.
func (s *Server) replay(pages []*page) {
	const persist = time.Minute
	for _, p := range pages {
		var ops []*Op
		for data := p.data; len(data) > 0; {
			terms := p.terms[data[0]]
			// What MinHold had left then is shorter by now.
			terms.TTL = max(terms.TTL-s.session.Clock.Now().Sub(p.last), 0)
			var key, id string
			key, data = cutText(data[1:])
			id, data = cutText(data)
			op := s.session.NewOp(terms, key, id)
			op.Persist, ops = persist, append(ops, op)
		}
		s.Do(s.ctx, nil, s.session.Clock.Now().Add(s.session.Timeout), ops)
		for _, op := range ops {
			op.Outcome() // One that has failed goes on by itself.
		}
	}
}

func cutText(data []byte) (text string, rest []byte) {
	n, size := binary.Uvarint(data)
	return string(data[size:][:n]), data[size:][n:]
}
