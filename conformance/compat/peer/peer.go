// Package peer offers a Client's calls over net/rpc. It is compiled against the
// earlier release too, so it may use only the API that both have.
package peer

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

// Pipes joins a process's input and output into a connection.
type Pipes struct {
	io.Reader
	io.WriteCloser
}

// A Peer is one Client and its holds. Connect must be called first.
type Peer struct {
	client *leasehold.Client
	holds  sync.Map // Grant.ID → *leasehold.Hold
	ids    atomic.Int64
	waits  atomic.Int64
}

// A Deployment is one server, or a quorum of several.
type Deployment struct {
	Addrs    []string
	Redisson bool
}

// A Kind is a way to hold a name.
type Kind string

// The kinds.
const (
	Mutex     Kind = "mutex"
	Writer    Kind = "writer"
	Reader    Kind = "reader"
	Semaphore Kind = "semaphore" // two permits of three
	Multi     Kind = "multi"     // the name and one more
)

// A Request asks for a lock.
type Request struct {
	Kind                 Kind
	Name, Label          string
	Wait, Lease, MinHold time.Duration
	Fenced               bool
}

// A Grant is a hold, or the news that the lock is busy.
type Grant struct {
	ID, Token int64
	Busy      bool
}

// Connect makes the Client.
func (p *Peer) Connect(d Deployment, _ *bool) (err error) {
	opts := []leasehold.Option{leasehold.WithObserver(waitCounter{&p.waits}), leasehold.WithTimeout(20 * time.Second)}
	if d.Redisson {
		opts = append(opts, leasehold.WithRedisson())
	}
	var rdbs []redis.UniversalClient
	for _, addr := range d.Addrs {
		rdbs = append(rdbs, redis.NewClient(&redis.Options{Addr: addr}))
	}
	if len(rdbs) > 1 {
		p.client, err = leasehold.NewQuorum(rdbs, opts...)
	} else {
		p.client, err = leasehold.New(rdbs[0], opts...)
	}
	return err
}

type waitCounter struct{ waits *atomic.Int64 }

func (w waitCounter) Observe(_ context.Context, e leasehold.Event) {
	if e.Type == leasehold.EventWaited {
		w.waits.Add(1)
	}
}

// Waits counts the calls that have begun to wait.
func (p *Peer) Waits(_ bool, n *int64) error {
	*n = p.waits.Load()
	return nil
}

// Lock takes a lock.
func (p *Peer) Lock(r Request, g *Grant) error {
	opts := []leasehold.LockOption{leasehold.Label(r.Label)}
	if r.Fenced {
		opts = append(opts, leasehold.Fenced())
	}
	if r.MinHold > 0 {
		opts = append(opts, leasehold.MinHold(r.MinHold))
	}
	try := p.client.Mutex(r.Name, opts...).TryLock
	switch r.Kind {
	case Writer:
		try = p.client.RWMutex(r.Name, opts...).TryLock
	case Reader:
		try = p.client.RWMutex(r.Name, opts...).TryRLock
	case Multi:
		try = p.client.MultiMutex([]string{r.Name, r.Name + "+"}, opts...).TryLock
	case Semaphore:
		try = func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
			return p.client.Semaphore(r.Name, 3, opts...).TryAcquire(ctx, 2, wait, lease)
		}
	}
	_, h, err := try(context.Background(), r.Wait, r.Lease)
	return p.keep(h, err, g)
}

func (p *Peer) keep(h *leasehold.Hold, err error, g *Grant) error {
	if g.Busy = errors.Is(err, leasehold.ErrBusy); g.Busy {
		return nil
	}
	if err == nil {
		g.ID, g.Token = p.ids.Add(1), h.Token()
		p.holds.Store(g.ID, h)
	}
	return err
}

func (p *Peer) hold(g Grant) *leasehold.Hold {
	h, _ := p.holds.Load(g.ID)
	return h.(*leasehold.Hold)
}

// Unlock releases a hold.
func (p *Peer) Unlock(g Grant, _ *bool) error { return p.hold(g).Unlock() }

// HandOver turns a hold into a ticket.
func (p *Peer) HandOver(g Grant, ticket *string) (err error) {
	*ticket, err = p.hold(g).HandOver(context.Background())
	return err
}

// Resume turns a ticket into a hold.
func (p *Peer) Resume(ticket string, g *Grant) error {
	_, h, err := p.client.Resume(context.Background(), ticket)
	return p.keep(h, err, g)
}

// Inspect describes a lock.
func (p *Peer) Inspect(name string, info *leasehold.LockInfo) (err error) {
	*info, err = p.client.Inspect(context.Background(), name)
	return err
}

// SetLatch sets a latch to two, unless it is set.
func (p *Peer) SetLatch(name string, set *bool) (err error) {
	*set, err = p.client.Latch(name).TrySet(context.Background(), 2, time.Hour)
	return err
}

// CountDown counts a latch down, and gives what is left.
func (p *Peer) CountDown(name string, left *int) (err error) {
	latch := p.client.Latch(name)
	if err = latch.CountDown(context.Background()); err == nil {
		*left, err = latch.Count(context.Background())
	}
	return err
}

// AwaitLatch returns when a latch is open.
func (p *Peer) AwaitLatch(name string, _ *bool) error {
	return p.client.Latch(name).Wait(context.Background())
}
