package main

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"
)

var (
	cycleRate     = metric{"cycles/s", higher}
	callRate      = metric{"calls/s", higher}
	refusedShare  = metric{"refused, %", neither}
	limitShare    = metric{"% of the limit", neither}
	worstWait     = metric{"worst wait, ms", lower}
	cpuPerCycle   = metric{"Redis CPU a cycle, µs", lower}
	scriptPerCall = metric{"script time a cycle, µs", lower}
)

// load is goroutines that lock and unlock as fast as they can.
type load struct {
	topology   topology
	far        bool
	clients    int // 1 if zero
	goroutines int // for each client
	terms      terms
	names      namer   // a new name each time if nil
	hot        bool    // one name, on which exclusion is checked
	timed      bool    // waits are timed, as they are for a hot name
	works      bool    // one round trip of work inside the lock
	span       float64 // measured time, in plain turns; 1 if zero

	// patience, if set, returns the deadline of the next call, or zero for none.
	patience func(*rand.Rand) time.Duration
	// refusal, if set, picks the errors that are counted and do not fail the turn.
	refusal func(error) bool
}

// namer returns a goroutine's source of names.
type namer func(rng *rand.Rand, goroutine int) func() string

func newNames(prefix string) namer {
	return func(_ *rand.Rand, goroutine int) func() string {
		own, n := prefix+strconv.Itoa(goroutine)+":", 0
		return func() string {
			n++
			return own + strconv.Itoa(n)
		}
	}
}

func fewNames(n int) namer {
	return func(rng *rand.Rand, _ int) func() string {
		return func() string { return "order:" + strconv.Itoa(rng.IntN(n)) }
	}
}

func unevenNames(rng *rand.Rand, _ int) func() string {
	zipf := rand.NewZipf(rng, 1.1, 1, 9999)
	return func() string { return "order:" + strconv.FormatUint(zipf.Uint64(), 10) }
}

// tally is a crowd's progress.
type tally struct{ cycles, refused int64 }

// crowd is a load at work, in Go or in Java.
type crowd interface {
	// mark ends the warm-up: waits count from here.
	mark() error
	tally() (tally, error)
	// stop returns the longest timed wait, counting only what lay
	// between mark and stop.
	stop() (time.Duration, error)
}

// entrants returns a row for each library under this load.
func (l load) entrants(libraries ...library) (rows []entrant) {
	for _, lib := range libraries {
		rows = append(rows, l.entrant(lib.name, func(t *turn, at target) (crowd, error) { return startGoCrowd(t, at, l, lib) }))
	}
	return rows
}

func (l load) entrant(name string, start func(*turn, target) (crowd, error)) entrant {
	return entrant{name, func(t *turn) (sample, error) {
		at, err := l.target(t)
		if err != nil {
			return nil, err
		}
		var roundTrip time.Duration
		if l.hot && l.works {
			if roundTrip, err = t.roundTrip(at, 21); err != nil {
				return nil, err
			}
		}
		c, err := start(t, at)
		if err != nil {
			return nil, err
		}
		s, err := watch(t, at, c, time.Duration(cmp.Or(l.span, 1)*float64(t.duration)))
		worst, stopErr := c.stop()
		if err := cmp.Or(stopErr, err); err != nil {
			return nil, err
		}
		s[worstWait] = worst.Seconds() * 1000
		s[limitShare] = 100 * s[cycleRate] * 2 * roundTrip.Seconds()
		return s, nil
	}}
}

func (l load) target(t *turn) (target, error) {
	if l.far {
		return t.reachByLink(farLatency)
	}
	return t.reach(l.topology)
}

// watch lets c warm up, then measures it for span, or until it has done a cycle.
func watch(t *turn, at target, c crowd, span time.Duration) (sample, error) {
	if err := t.progress(c, tally{}, span/5); err != nil {
		return nil, err
	}
	if err := c.mark(); err != nil {
		return nil, err
	}
	from, err := read(t, at, c)
	if err != nil {
		return nil, err
	}
	if err := t.progress(c, from.tally, span); err != nil {
		return nil, err
	}
	to, err := read(t, at, c)
	if err != nil {
		return nil, err
	}
	seconds, cycles, refused := to.at.Sub(from.at).Seconds(), float64(to.cycles-from.cycles), float64(to.refused-from.refused)
	return sample{
		cycleRate:     cycles / seconds,
		callRate:      (cycles + refused) / seconds,
		refusedShare:  100 * refused / (cycles + refused),
		cpuPerCycle:   float64((to.cpu - from.cpu).Microseconds()) / cycles,
		scriptPerCall: float64((to.scripts - from.scripts).Microseconds()) / cycles,
	}, nil
}

type reading struct {
	serverTime
	tally
	at time.Time
}

func read(t *turn, at target, c crowd) (r reading, err error) {
	if r.serverTime, err = at.spent(t.ctx); err != nil {
		return r, err
	}
	r.tally, err = c.tally()
	r.at = time.Now()
	return r, err
}

// progress returns after atLeast, once c has got past since.
func (t *turn) progress(c crowd, since tally, atLeast time.Duration) error {
	if err := t.sleep(atLeast); err != nil {
		return err
	}
	return t.until("a cycle", func() (bool, error) {
		now, err := c.tally()
		return now.cycles > since.cycles, err
	})
}

func (t *turn) sleep(d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-t.ctx.Done():
		return context.Cause(t.ctx)
	}
}

// until polls done, and gives up after stallLimit.
func (t *turn) until(what string, done func() (bool, error)) error {
	for start := time.Now(); time.Since(start) < stallLimit; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if err := t.sleep(10 * time.Millisecond); err != nil {
			return err
		}
	}
	return errors.New("gave up waiting for " + what)
}
