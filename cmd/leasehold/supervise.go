package main

import (
	"cmp"
	"syscall"
	"time"
)

const (
	// grace is the most time that a process gets between SIGTERM and SIGKILL.
	grace = 5 * time.Second
	// lookEvery is how often processes that should be ending are looked for.
	lookEvery = 20 * time.Millisecond
)

// A job is a command, and the lease that it starts under.
type job struct {
	Path string
	Args []string
	// Deadline is when the lock can no longer be relied on. The command is
	// terminated Notice before it, and killed at it.
	Deadline time.Time
	Notice   time.Duration
}

// An order is one piece of news for the supervisor.
type order struct {
	Deadline time.Time
	Signal   received
	Lost     bool
}

// received is a signal that leasehold got.
type received struct {
	Number syscall.Signal
	// ByGroup is set if the whole process group got it, as from a terminal.
	ByGroup bool
}

func (r received) isCtrlC() bool { return r.ByGroup && r.Number == syscall.SIGINT }

// ends reports whether the signal asks a program to end, rather than to reload or report.
func (r received) ends() bool {
	return r.Number == syscall.SIGINT || r.Number == syscall.SIGTERM || r.Number == syscall.SIGQUIT
}

// A result is how a job ended.
type result struct {
	Status  int
	Message string
	// Signal is the one that the command died of, if any.
	Signal syscall.Signal
	// Asked is a signal that had asked the whole group to end by then, if any.
	Asked received
	// Stopped is set if the command was stopped for want of the lock.
	Stopped bool
	// Interrupted is set if it died of Ctrl-C.
	Interrupted bool
}

func failure(e *exit) result { return result{Status: e.status, Message: e.message} }

// supervise runs a job to its end. It keeps the deadline itself, so the command
// is stopped in time even if no more orders come. Closing orders kills the command.
// It calls started once the command runs.
//
// What a command leaves running is left alone, unless it was stopped or ended
// over a signal: then its children are unfinished work, and must go before the lock does.
func supervise(j job, orders <-chan order, started func(), caughtItself func() received) result {
	deadline := monotonic(j.Deadline)
	if time.Until(deadline) <= j.Notice {
		return result{Stopped: true}
	}
	t, err := startTree(j)
	if err != nil {
		return failure(cannotRun(j.Args[0], err))
	}
	defer t.close()
	started()
	var (
		r        *result   // set once the command has ended
		asked    received  // the latest signal that asked it to end
		killAt   time.Time // set once the processes have been told to end
		lockless bool
		stopped  bool
	)
	for {
		next := time.Until(deadline) - j.Notice
		if !killAt.IsZero() {
			next = min(lookEvery, time.Until(deadline).Abs())
		}
		select {
		case ended := <-t.ended:
			// The command may end over a signal to the group before the order comes.
			r, asked = &ended, cmp.Or(asked, caughtItself(), ended.Asked)
		case o, ok := <-orders:
			switch {
			case !ok:
				orders, deadline = nil, time.Now()
			case o.Lost:
				lockless = true
			case !o.Deadline.IsZero():
				deadline = monotonic(o.Deadline)
			case o.Signal.Number != 0 && r == nil:
				t.pass(o.Signal)
			}
			if o.Signal.ends() {
				asked = o.Signal
			}
		case <-time.After(next):
			lockless = lockless || killAt.IsZero()
		}

		now := time.Now()
		if killAt.IsZero() {
			switch {
			case r == nil && !lockless:
				continue
			case r != nil && r.Signal == 0 && asked.Number == 0:
				return *r
			case lockless || !asked.ByGroup:
				t.terminate()
			}
			killAt, stopped = now.Add(grace), lockless
		}
		if now.After(killAt) || now.After(deadline) {
			t.kill()
		}
		if r != nil && t.empty() {
			r.Stopped, r.Interrupted = stopped, r.Signal == syscall.SIGINT && asked.isCtrlC()
			return *r
		}
	}
}

// monotonic makes a time from another process proof against changes to the clock.
func monotonic(t time.Time) time.Time {
	now := time.Now()
	return now.Add(t.Sub(now))
}
