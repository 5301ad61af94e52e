package sender

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// probeEvery bounds how long a new replica goes unnoticed.
	probeEvery = 100 * time.Millisecond
	// A server whose last replica has just left may have been deposed by it.
	deposedFor = 15 * time.Second
	// unwatched is a pause in which a replica may have come and taken over. It
	// exceeds the time between the checks of a hold.
	unwatched = 2 * time.Second
)

// replication decides how many acknowledgements a lane's writes need.
type replication struct {
	fixed   int           // or AutoReplicas
	timeout time.Duration // of one WAIT

	mu         sync.Mutex // guards the rest
	probed     time.Time
	known      bool
	need       int
	server     string              // the replication id that last answered
	psyncs     string              // how often replicas had asked it to sync, if it had none
	histories  map[string]*history // by replication id
	infoDenied bool
	waitDenied bool
}

// A history is kept for each server that has had a replica.
type history struct {
	seen time.Time // when the server last answered
	left time.Time // when its last replica was first missed; zero while it has one
}

// A plan says what a batch adds to its script calls.
type plan struct {
	probe Probe
	// Where INFO is denied, a WAIT ahead of the script counts the replicas.
	count                 bool
	countMin, countMillis int
	need                  int // acknowledgements to WAIT for
}

// A verdict is what a batch showed.
type verdict struct {
	unacked                error
	replicated, replaced   bool
	server                 string
	infoDenied, waitDenied error // set when newly found, with default options
}

func (r *replication) plan() plan {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := plan{need: r.required()}
	// After a failover, connections may still lead to either server. A batch
	// that goes without a WAIT must then learn which one it met.
	if time.Since(r.probed) >= probeEvery || p.need == 0 && r.failingOver() {
		switch {
		case r.infoDenied:
		// Sentinels, DNS and a cluster's nodes go on naming a deposed primary
		// for a moment, to newcomers too.
		case r.fixed == AutoReplicas && time.Since(r.probed) >= deposedFor:
			p.probe = ProbePast
		default:
			p.probe = ProbeNow
		}
		p.count = r.infoDenied && !r.waitDenied && r.fixed == AutoReplicas
		if p.count && !r.known {
			p.countMin, p.countMillis = 1, int(max(min(r.timeout, probeEvery).Milliseconds(), 1))
		}
	}
	return p
}

// failingOver reports whether another server that had a replica has answered lately.
func (r *replication) failingOver() bool {
	if r.fixed != AutoReplicas || r.waitDenied {
		return false
	}
	for server, h := range r.histories {
		if server != r.server && time.Since(h.seen) < time.Minute {
			return true
		}
	}
	return false
}

func (r *replication) required() int {
	switch {
	case r.fixed != AutoReplicas:
		return r.fixed
	case r.waitDenied:
		return 0
	}
	return r.need
}

func (r *replication) learn(p plan, report string, count, wait *redis.Cmd) (v verdict) {
	r.mu.Lock()
	defer r.mu.Unlock()
	acks, waitErr := r.acks(wait, &v)
	counted, countErr := r.acks(count, &v)
	informed := r.read(report, &v)
	if count != nil && countErr == nil {
		r.observe("", counted+acks > 0, false)
		informed = true
	}

	need := r.required()
	if !informed && !r.waitDenied {
		need = max(need, p.need)
	}
	v.replicated, v.server = need > 0, r.server
	switch {
	case r.fixed == AutoReplicas && !r.waitDenied && (!r.known || p.probe != ProbeNone && !informed && need == 0),
		need > 0 && wait == nil:
		v.unacked = ErrAckSkipped
	case need > 0 && waitErr != nil:
		v.unacked = fmt.Errorf("%w: WAIT: %w", ErrUnacked, waitErr)
	case acks < need:
		v.unacked = fmt.Errorf("%w: %d of %d answered within %v", ErrUnacked, acks, need, r.timeout)
	}
	return v
}

// acks reads the reply to a WAIT, if one was sent.
func (r *replication) acks(wait *redis.Cmd, v *verdict) (int, error) {
	if wait == nil {
		return 0, nil
	}
	n, err := wait.Int()
	if err != nil && r.fixed == AutoReplicas && denies(err) {
		r.waitDenied, v.waitDenied = true, err
	}
	return n, err
}

// denies tells a forbidden WAIT from one that failed this time.
func denies(err error) bool {
	var refusal redis.Error
	if !errors.As(err, &refusal) {
		return false
	}
	text := strings.ToLower(refusal.Error())
	if !strings.Contains(text, "wait") {
		return false
	}
	for _, sign := range []string{"noperm", "unknown command", "unsupported", "not supported", "not allowed", "disabled"} {
		if strings.Contains(text, sign) {
			return true
		}
	}
	return false
}

// read takes in the script's report, and says whether it told anything.
func (r *replication) read(report string, v *verdict) bool {
	reason, denied := strings.CutPrefix(report, "denied ")
	switch {
	case report == "":
		return false
	// A server with no replication section has no replication.
	case denied && !strings.Contains(reason, "section"):
		r.infoDenied = true
		if r.fixed == AutoReplicas {
			v.infoDenied = errors.New(reason)
		}
		return false
	}
	server := field(report, "master_replid")
	v.replaced = r.server != "" && r.server != server
	former, psyncs, now := field(report, "master_replid2"), field(report, "psyncs"), time.Now()
	promoted := strings.Trim(former, "0") != ""
	successor, pause := promoted && server != r.server, now.Sub(r.probed)
	if successor {
		// A later connection may yet lead to the server that this one has replaced.
		r.histories[former] = cmp.Or(r.histories[former], &history{})
		r.histories[former].seen = now
	}
	if ms, err := strconv.Atoi(field(report, "alone_ms")); err == nil {
		r.histories[server] = &history{left: now.Add(-time.Duration(ms) * time.Millisecond)}
	} else if !successor && psyncs != "" && psyncs != r.psyncs && pause >= unwatched && pause < deposedFor {
		// A replica has come and gone. After a longer pause, alone_ms tells.
		r.histories[server] = &history{left: now}
	}
	r.psyncs = psyncs
	// A replica that is still loading its first copy can acknowledge nothing.
	r.observe(server, strings.Contains(report, "state=online"), promoted)
	return true
}

func (r *replication) observe(server string, hasReplica, promoted bool) {
	now := time.Now()
	h := r.histories[server]
	if earlier := r.histories[r.server]; h == nil && !promoted && earlier != nil {
		// A restart changes the id, and is no proof of being the primary.
		h = &history{left: earlier.left}
	}
	if h == nil && hasReplica {
		h = &history{}
	}
	r.probed, r.known, r.server, r.need = now, true, server, 0
	maps.DeleteFunc(r.histories, func(_ string, other *history) bool { return now.Sub(other.seen) > time.Hour })
	if h == nil {
		return
	}
	r.histories[server], h.seen = h, now
	if hasReplica {
		h.left = time.Time{}
	} else if h.left.IsZero() {
		h.left = now
	}
	if hasReplica || now.Sub(h.left) < deposedFor {
		r.need = 1
	}
}

func field(report, name string) string {
	_, rest, _ := strings.Cut(report, "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}
