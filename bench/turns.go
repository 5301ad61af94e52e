package main

import (
	"context"
	"io"
	"log"
	"net/rpc"
	"os"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

// With -beside, this file is copied into the bench of another commit, to make
// that take turns on request. So it may use only what every such commit has, and
// it starts from init, since main belongs to that commit.

const serveTurnsVariable = "LEASEHOLD_BENCH_SERVE_TURNS"

func init() {
	if os.Getenv(serveTurnsVariable) == "" {
		return
	}
	logging.Disable()
	turns := new(Turns)
	if err := rpc.Register(turns); err != nil {
		log.Fatal(err)
	}
	rpc.ServeConn(pipes{os.Stdin, os.Stdout})
	turns.servers.close()
	os.Exit(0)
}

// pipes joins a process's input and output into a connection.
type pipes struct {
	io.Reader
	io.WriteCloser
}

// Turns takes one turn at a time. As in a plain run, each workload gets new servers.
type Turns struct {
	workload string
	servers  farm
}

// A TurnRequest names an entrant of a workload, and gives the flags that size a turn.
type TurnRequest struct {
	Workload, Entrant string
	Duration, Lease   time.Duration
	Holds             int
}

// Take gives the turn's figures by the metric's name, or none if there is no such entrant.
func (ts *Turns) Take(r TurnRequest, figures *map[string]float64) error {
	c, err := parseFlags([]string{"-duration", r.Duration.String(), "-lease", r.Lease.String(), "-holds", strconv.Itoa(r.Holds)})
	if err != nil {
		return err
	}
	if ts.workload != r.Workload {
		ts.servers.close()
		ts.workload, ts.servers = r.Workload, farm{}
	}
	for _, w := range workloads(c) {
		for _, e := range w.entrants {
			if w.name != r.Workload || e.name != r.Entrant {
				continue
			}
			// A real run's context can be cancelled too, which costs each lock a little.
			ctx, cancel := context.WithCancel(context.Background())
			s, err := (&turn{config: c, ctx: ctx, farm: ts.servers}).take(e)
			cancel()
			for m, figure := range s {
				(*figures)[m.name] = figure
			}
			return err
		}
	}
	return nil
}
