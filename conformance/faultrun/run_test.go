//go:build unix

package faultrun

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/history"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A run is one deployment, its client processes, and all that they report.
type run struct {
	t       *testing.T
	rng     *rand.Rand
	began   time.Duration
	servers []*testredis.Server
	names   []target // the quick ones
	seats   []*seat
	settle  func()
	faults  map[string]int
	slowest time.Duration // from the end of a fault to progress
	losses  []span        // the faults in which a server may have lost grants
	// operations counts the grants and releases in the history, a hold of
	// several names once.
	operations atomic.Int64

	mu       sync.Mutex // guards the rest, and each seat's granted and outage
	holds    []reported
	down     map[string]downtime // by probe, summed over the seats
	outcomes map[string]int
	flaws    []string
}

type span struct{ from, to time.Duration }

// A reported hold lasts as long as it was promised, and its context was alive at least until alive.
type reported struct {
	history.Hold
	alive time.Duration
}

// history returns the holds as they must not overlap. A promise holds until a
// server loses data, and from then on only for as long as its context is alive.
func (r *run) history() (holds []history.Hold) {
	for _, h := range r.holds {
		if i := slices.IndexFunc(r.losses, func(loss span) bool { return loss.to > h.Start }); i >= 0 {
			h.End = min(h.End, max(h.alive, r.losses[i].from))
		}
		if h.End >= h.Start {
			holds = append(holds, h.Hold)
		}
	}
	return holds
}

// A seat is a place for one client process at a time. The first reaches the
// servers directly, and so meets refused connections; the others have links.
type seat struct {
	name    string
	job     job
	links   map[*testredis.Server]*faultlink.Link
	granted map[string]time.Duration // by name, when last
	outage  string                   // the latest
	lives   int

	cmd    *exec.Cmd // nil between processes
	stdin  io.Closer
	stderr bytes.Buffer
	read   chan struct{} // closed after the last report
}

func newRun(t *testing.T, j job, servers []*testredis.Server, settle func()) *run {
	r := &run{
		t: t, rng: rand.New(rand.NewPCG(*seed, uint64(len(j.Access.Topology)))), began: now(),
		servers: servers, names: targets(j.Access.Topology, "quick"), settle: settle,
		faults: map[string]int{}, outcomes: map[string]int{}, down: map[string]downtime{},
	}
	j.Pause, _ = pace()
	for i, name := range []string{"a", "b", "c"} {
		s := &seat{name: name, job: j, granted: map[string]time.Duration{}}
		if i > 0 {
			s.job.Access, s.links = j.Access.Linked(t, servers...)
		}
		s.job.Access.Protocol = 3 - i%2
		r.seats = append(r.seats, s)
		r.start(s)
		t.Cleanup(func() { r.kill(s) })
	}
	r.progress(r.seats...)
	return r
}

func (r *run) start(s *seat) {
	s.job.Seed = r.rng.Uint64()
	s.lives++
	text, err := json.Marshal(s.job)
	require.NoError(r.t, err)
	binary, err := os.Executable()
	require.NoError(r.t, err)
	cmd := exec.Command(binary)
	cmd.Env, cmd.Stderr = append(os.Environ(), clientEnv+"="+string(text)), &s.stderr
	s.stdin, err = cmd.StdinPipe()
	require.NoError(r.t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(r.t, err)
	require.NoError(r.t, cmd.Start())
	s.cmd, s.read = cmd, make(chan struct{})
	go r.listen(s, fmt.Sprint(s.name, s.lives), stdout)
}

// listen takes in the reports of one process.
func (r *run) listen(s *seat, process string, stdout io.Reader) {
	defer close(s.read)
	places := map[int64]int{} // of each hold in r.holds
	for decoder := json.NewDecoder(stdout); decoder.More(); {
		var in report
		err := decoder.Decode(&in)
		r.mu.Lock()
		place, known := places[in.Hold]
		switch {
		case err != nil:
			r.flaws = append(r.flaws, err.Error())
			r.mu.Unlock()
			return
		case in.Flaw != "":
			r.flaws = append(r.flaws, fmt.Sprintf("%s at %v: %s", process, now()-r.began, in.Flaw))
		case in.Probe != "":
			r.down[in.Probe] = r.down[in.Probe].plus(in.Down)
		case in.Outcome != "":
			r.outcomes[in.Outcome]++
			if strings.HasSuffix(in.Outcome, leasehold.ErrUnavailable.Error()) {
				s.outage = in.Error
			}
		case known:
			for i := range in.Names {
				r.holds[place+i].End, r.holds[place+i].alive = in.End-r.began, in.Alive-r.began
			}
		default:
			places[in.Hold] = len(r.holds)
			r.operations.Add(2)
			for _, name := range in.Names {
				s.granted[name] = in.Start
				r.holds = append(r.holds, reported{history.Hold{
					Name: name, Owner: process, Weight: in.Weight, Size: in.Size, Token: in.Token,
					Start: in.Start - r.began, End: in.End - r.began,
				}, in.Alive - r.began})
			}
		}
		r.mu.Unlock()
	}
}

func (r *run) signal(s *seat, signal syscall.Signal) {
	require.NoError(r.t, s.cmd.Process.Signal(signal))
}

func (r *run) kill(s *seat) {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill()
		_ = r.reap(s) // it was killed
	}
}

// reap waits for a process to end. A panic or a data race shows on its stderr.
func (r *run) reap(s *seat) error {
	<-s.read
	err := s.cmd.Wait()
	assert.Empty(r.t, s.stderr.String(), "client %s", s.name)
	s.cmd = nil
	s.stderr.Reset()
	return err
}

// progress returns once each of seats has been granted each quick name anew. A
// quorum has no queue and promises nobody a turn, so there it takes each seat
// to have had some name, and each name to have gone to some seat.
func (r *run) progress(seats ...*seat) {
	r.t.Helper()
	since := now()
	rig.Await(r.t, "progress", func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		var stuck []string
		for _, s := range seats {
			var lacks []string
			for _, t := range r.names {
				served := s.granted[t.name] > since
				if s.job.Access.Topology == rig.Quorum {
					served = slices.ContainsFunc(r.names, func(other target) bool { return s.granted[other.name] > since }) &&
						slices.ContainsFunc(seats, func(other *seat) bool { return other.granted[t.name] > since })
				}
				if !served {
					lacks = append(lacks, t.name)
				}
			}
			if len(lacks) > 0 {
				stuck = append(stuck, fmt.Sprintf("%s, whose last outage was %q, without %v", s.name, s.outage, lacks))
			}
		}
		return rig.Want(len(stuck) == 0, strings.Join(stuck, "\n"))
	})
}

// inflict runs one fault to its end, and sees the clients recover.
func (r *run) inflict(f fault) {
	r.t.Logf("%8.3fs %s", (now() - r.began).Seconds(), f.name)
	if f.loses {
		// The stretch stays open if the run stops short in it.
		r.losses = append(r.losses, span{now() - r.began, math.MaxInt64})
	}
	f.inflict()
	r.faults[f.name]++
	mended := now()
	r.settle()
	r.progress(r.seats...)
	if f.loses {
		r.losses[len(r.losses)-1].to = now() - r.began
	}
	r.slowest = max(r.slowest, now()-mended)
	_, rest := pace()
	r.linger(rest)
}

// linger lets the present state last between half of d and d.
func (r *run) linger(d time.Duration) { time.Sleep(d/2 + upTo(r.rng, d/2)) }

// stop has the clients finish their work and end.
func (r *run) stop() {
	for _, s := range r.seats {
		require.NoError(r.t, s.stdin.Close())
	}
	for _, s := range r.seats {
		select {
		case <-s.read:
			assert.NoError(r.t, r.reap(s), "client %s", s.name)
		case <-time.After(rig.Patience):
			r.signal(s, syscall.SIGQUIT) // reap then shows its goroutines
			r.t.Errorf("client %s did not end: %v", s.name, r.reap(s))
		}
	}
}

// assertEveryKeyExpires passes over the record of who the primary is.
func (r *run) assertEveryKeyExpires() {
	if r.t.Failed() {
		return // a server may still be down
	}
	for _, s := range r.servers {
		var keys, expiring int
		// A sentinel or an empty server has no such line.
		if _, err := fmt.Sscanf(rig.Info(s, "keyspace", "db0"), "keys=%d,expires=%d", &keys, &expiring); err == nil {
			records := rig.Admin(s).Keys(r.t.Context(), "lock:leasehold-primary:*").Val()
			assert.LessOrEqual(r.t, keys-expiring, len(records), "keys that never expire")
		}
	}
}
