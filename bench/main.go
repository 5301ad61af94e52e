// Command bench measures leasehold beside its peers, on Redis servers that it
// starts on loopback. It prints Markdown tables and writes an SVG chart.
//
//	go run .                                  # everything, in about twenty minutes
//	go run . -list
//	go run . -workloads '^hot' -entrants 'leasehold|redsync'
//	go run . -workloads '^many' -entrants '^leasehold$' -beside 56f5ae3
//	go run . -workloads '^many-512$' -entrants '^leasehold$' -cpuprofile cpu.prof
//
// It needs redis-server on PATH, or LEASEHOLD_REDIS_SERVER. Redisson's rows
// also need a JDK and Maven, and are left out without them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"regexp"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

type config struct {
	workloads, entrants regexp.Regexp
	rounds              int
	duration            time.Duration
	holds               int
	lease               time.Duration
	svg, cpuProfile     string
	list                bool
	beside              string
}

func main() {
	log.SetFlags(0)
	logging.Disable()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func parseFlags(args []string) (*config, error) {
	c, all := new(config), regexp.MustCompile("")
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.TextVar(&c.workloads, "workloads", all, "run only the workloads that match this `regexp`")
	flags.TextVar(&c.entrants, "entrants", all, "run only the entrants that match this `regexp`")
	flags.IntVar(&c.rounds, "rounds", 5, "turns for each entrant; the median is reported")
	flags.DurationVar(&c.duration, "duration", 500*time.Millisecond, "measured time of a plain turn; warm-ups and other turns scale with it")
	flags.IntVar(&c.holds, "holds", 100_000, "size of the holds, list, waiters and overload workloads; scale-* use a tenth")
	flags.DurationVar(&c.lease, "lease", 30*time.Second, "lease in the holds workload, which watches for a third of it")
	flags.StringVar(&c.svg, "svg", "bench.svg", "write the chart to this `file`; empty for none")
	flags.StringVar(&c.cpuProfile, "cpuprofile", "", "write a CPU profile, tagged by workload and entrant, to this `file`")
	flags.StringVar(&c.beside, "beside", "", "also run the library's own entrants as they were at this git `commit`")
	flags.BoolVar(&c.list, "list", false, "list the workloads and their entrants, and exit")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	switch {
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q: pick workloads with -workloads", flags.Arg(0))
	case c.rounds < 1 || c.duration <= 0 || c.lease <= 0:
		return nil, errors.New("-rounds, -duration and -lease must be positive")
	case c.holds < 1000:
		return nil, errors.New("-holds must be at least 1000")
	}
	return c, nil
}

func run(ctx context.Context, args []string, out io.Writer) error {
	c, err := parseFlags(args)
	if err != nil {
		return err
	}
	chosen := c.choose(workloads(c))
	if len(chosen) == 0 {
		return errors.New("nothing matches -workloads and -entrants: see -list")
	}
	if c.list {
		_, err := io.WriteString(out, listing(chosen))
		return err
	}
	if c.beside != "" {
		past, err := startPast(ctx, c)
		if err != nil {
			return fmt.Errorf("-beside %s: %w", c.beside, err)
		}
		defer past.close()
		past.join(chosen)
	}
	if c.cpuProfile != "" {
		file, err := os.Create(c.cpuProfile)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	return c.report(ctx, chosen, out)
}

func (c *config) choose(all []workload) (chosen []workload) {
	for _, w := range all {
		w.entrants = slices.DeleteFunc(w.entrants, func(e entrant) bool { return !c.entrants.MatchString(e.name) })
		if c.workloads.MatchString(w.name) && len(w.entrants) > 0 {
			chosen = append(chosen, w)
		}
	}
	return chosen
}

// report prints each table as its workload ends. An entrant that fails is
// marked in its table, and fails the run once the rest have had their turns.
func (c *config) report(ctx context.Context, chosen []workload, out io.Writer) error {
	machine, err := describeMachine(ctx)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(out, preamble(c, machine)); err != nil {
		return err
	}
	java := new(jvm)
	defer java.close()

	var tables []table
	var failures error
	for _, w := range chosen {
		t := w.run(ctx, c, java)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if _, err := io.WriteString(out, t.markdown()); err != nil {
			return err
		}
		tables, failures = append(tables, t), errors.Join(failures, t.err())
	}
	if c.svg != "" {
		failures = errors.Join(failures, os.WriteFile(c.svg, []byte(chart(tables, machine)), 0o644))
	}
	return failures
}
