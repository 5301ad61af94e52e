package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/leasehold/leasehold/internal/revision"
)

//go:embed turns.go
var turnsSource []byte

// peerName matches the entrants that are other libraries.
var peerName = regexp.MustCompile(`^(redsync|redislock|rueidislock|Redisson)`)

// past is the bench of another commit, in a process of its own. It is idle
// except in its turns, which alternate with today's.
type past struct {
	commit, dir string
	process     *exec.Cmd
	turns       *rpc.Client
}

func startPast(ctx context.Context, c *config) (*past, error) {
	dir, err := os.MkdirTemp("", "leasehold-bench-")
	if err != nil {
		return nil, err
	}
	p := &past{commit: c.beside, dir: dir}
	if err = p.build(ctx); err == nil {
		err = p.start()
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return p, nil
}

func (p *past) program() string { return filepath.Join(p.dir, "past.exe") }

func (p *past) build(ctx context.Context) error {
	if err := revision.Extract(ctx, p.commit, p.dir); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-o", p.program())
	cmd.Dir = filepath.Join(p.dir, "bench")
	if err := os.WriteFile(filepath.Join(cmd.Dir, "turns.go"), turnsSource, 0o600); err != nil {
		return err
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build its bench: %w\n%s", err, out)
	}
	return nil
}

func (p *past) start() error {
	p.process = exec.Command(p.program())
	p.process.Env, p.process.Stderr = append(os.Environ(), serveTurnsVariable+"=1"), os.Stderr
	in, errIn := p.process.StdinPipe()
	out, errOut := p.process.StdoutPipe()
	if err := errors.Join(errIn, errOut); err != nil {
		return err
	}
	p.turns = rpc.NewClient(pipes{out, in})
	return p.process.Start()
}

// close ends the process by closing its input, so that it stops its servers.
func (p *past) close() {
	_ = p.turns.Close()
	_ = p.process.Wait() // a failure has shown in its turns
	_ = os.RemoveAll(p.dir)
}

// join puts a twin from the past after each of the library's own entrants.
func (p *past) join(chosen []workload) {
	for i, w := range chosen {
		chosen[i].entrants = nil
		for _, e := range w.entrants {
			chosen[i].entrants = append(chosen[i].entrants, e)
			if !peerName.MatchString(e.name) {
				chosen[i].entrants = append(chosen[i].entrants, p.twin(w, e.name))
			}
		}
	}
}

func (p *past) twin(w workload, name string) entrant {
	return entrant{name + " at " + p.commit, func(t *turn) (sample, error) {
		var figures map[string]float64
		request := TurnRequest{Workload: w.name, Entrant: name, Duration: t.duration, Lease: t.lease, Holds: t.holds}
		if err := p.turns.Call("Turns.Take", request, &figures); err != nil {
			return nil, err
		}
		if len(figures) == 0 {
			return nil, fmt.Errorf("%w: that commit has no such entrant", errSkipped)
		}
		s := sample{}
		for _, m := range w.metrics {
			s[m] = figures[m.name]
		}
		return s, nil
	}}
}
