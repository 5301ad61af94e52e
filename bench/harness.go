package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/pprof"
	"slices"
)

// errSkipped marks an entrant that cannot run on this machine.
var errSkipped = errors.New("skipped")

// metric is a column of a table.
type metric struct {
	name   string
	better better
}

// better says which way a metric improves. One that has no such way gets no ratio.
type better int

const (
	neither better = iota
	higher
	lower
)

// sample is what one turn measured.
type sample map[metric]float64

// entrant is a row of a table: a library, a way to use one, or a size.
type entrant struct {
	name string
	run  func(*turn) (sample, error)
}

// workload is a table. Ratios compare its first entrant with each of the rest.
type workload struct {
	name, about string
	metrics     []metric
	entrants    []entrant
	headline    bool // goes in the chart
}

// turn is one entrant's go at a workload. It has the servers to itself, empty.
type turn struct {
	*config
	ctx      context.Context
	farm     farm
	java     *jvm
	cleanups []func()
}

// atEnd has f run when the turn ends, before anything registered earlier.
func (t *turn) atEnd(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *turn) take(e entrant) (sample, error) {
	defer func() {
		for _, f := range slices.Backward(t.cleanups) {
			f()
		}
	}()
	runtime.GC() // nobody pays for the last entrant's garbage
	return e.run(t)
}

type row struct {
	name    string
	samples []sample
	err     error
}

type table struct {
	workload
	rows []row
}

// run gives every entrant one turn a round, and moves the first turn on each
// round, so that drift in the machine falls on all alike.
func (w workload) run(ctx context.Context, c *config, java *jvm) table {
	servers := farm{}
	defer servers.close()
	rows := make([]row, len(w.entrants))
	for round := range c.rounds {
		for i := range rows {
			i = (i + round) % len(rows)
			e, r := w.entrants[i], &rows[i]
			if r.name = e.name; r.err != nil || ctx.Err() != nil {
				continue
			}
			pprof.Do(ctx, pprof.Labels("workload", w.name, "entrant", e.name), func(ctx context.Context) {
				s, err := (&turn{config: c, ctx: ctx, farm: servers, java: java}).take(e)
				r.samples, r.err = append(r.samples, s), err
			})
		}
	}
	return table{w, rows}
}

func (t table) err() (err error) {
	for _, r := range t.rows {
		if r.err != nil && !errors.Is(r.err, errSkipped) {
			err = errors.Join(err, fmt.Errorf("%s, %s: %w", t.name, r.name, r.err))
		}
	}
	return err
}

func (r row) values(m metric) []float64 {
	values := make([]float64, len(r.samples))
	for i, s := range r.samples {
		values[i] = s[m]
	}
	return values
}

func (r row) median(m metric) float64 { return median(r.values(m)) }

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
