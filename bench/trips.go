package main

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"
)

var (
	tripsIn    = metric{"round trips to lock", neither}
	tripsOut   = metric{"to unlock", neither}
	tripsApart = metric{"round trips from unlock to entry", lower}
)

// countTrips counts, on the wire, the round trips of an uncontended cycle.
// The median cycle leaves out handshakes and health checks.
func countTrips(libraries ...library) (rows []entrant) {
	for _, lib := range libraries {
		rows = append(rows, entrant{lib.name, func(t *turn) (sample, error) {
			at, err := t.reachByLink(0)
			if err != nil {
				return nil, err
			}
			lock, err := lib.open(t, at, terms{})
			if err != nil {
				return nil, err
			}
			var in, out []float64
			for next := newNames("order:")(nil, 0); len(in) < 21; {
				before, inside := at.link.Stats().RoundTrips, int64(0)
				if err := lock(t.ctx, next(), func(context.Context) error {
					inside = at.link.Stats().RoundTrips
					return nil
				}); err != nil {
					return nil, err
				}
				in, out = append(in, float64(inside-before)), append(out, float64(at.link.Stats().RoundTrips-inside))
			}
			return sample{tripsIn: median(in), tripsOut: median(out)}, nil
		}})
	}
	return rows
}

// handOffLatency dwarfs all but the network, so that time counts round trips.
// Counting on the wire would include those that nobody waits for.
const handOffLatency = 10 * time.Millisecond

// timeHandOffs times the gap between one client's unlock and the entry of
// another, which was already waiting.
func timeHandOffs(libraries ...library) (rows []entrant) {
	for _, lib := range libraries {
		rows = append(rows, entrant{lib.name, func(t *turn) (sample, error) {
			at, err := t.reachByLink(0)
			if err != nil {
				return nil, err
			}
			holder, err := lib.open(t, at, terms{})
			if err != nil {
				return nil, err
			}
			waiter, err := lib.open(t, at, terms{})
			if err != nil {
				return nil, err
			}
			if _, err := handOff(t, holder, waiter); err != nil { // connects and subscribes
				return nil, err
			}
			at.link.SetLatency(handOffLatency)
			gap, err := handOff(t, holder, waiter)
			if err != nil {
				return nil, err
			}
			roundTrip, err := t.roundTrip(at, 3)
			return sample{tripsApart: gap.Seconds() / roundTrip.Seconds()}, err
		}})
	}
	return rows
}

func handOff(t *turn, holder, waiter locker) (time.Duration, error) {
	ctx, cancel := context.WithCancelCause(t.ctx)
	defer cancel(nil)
	defer time.AfterFunc(stallLimit, func() { cancel(errStalled) }).Stop()

	var left, entered time.Time
	waited := make(chan error, 1)
	if err := holder(ctx, "order:0", func(context.Context) error {
		go func() {
			waited <- waiter(ctx, "order:0", func(context.Context) error {
				entered = time.Now()
				return nil
			})
		}()
		// The random part keeps a poller from always being caught at the same point.
		err := t.sleep(4*handOffLatency + rand.N(2*handOffLatency))
		left = time.Now()
		return err
	}); err != nil {
		return 0, err
	}
	if err := <-waited; err != nil {
		return 0, cmp.Or(context.Cause(ctx), err)
	}
	if entered.Before(left) {
		return 0, errOverlap
	}
	return entered.Sub(left), nil
}
