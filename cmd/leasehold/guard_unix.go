//go:build unix

package main

import (
	"encoding/gob"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

// The guard is a second process of this program, between leasehold and the
// command. It is what stops the command when leasehold itself has been killed or
// suspended. All three stay in the caller's process group, so terminals, pipelines
// and job control treat the command as if it had been run directly.
//
// Its name has no "leasehold" in it, so that whoever kills by that name spares it.
const guardName = "lock-guard"

// A report is what the guard tells leasehold: that the job has started, or else its result.
type report struct {
	Started bool
	Result  result
}

// The guard stays on the main thread: the command dies with the thread that
// starts it, and that thread handles pending signals before it runs on.
func init() {
	if isGuard() {
		runtime.LockOSThread()
	}
}

func isGuard() bool { return len(os.Args) == 2 && os.Args[0] == guardName }

// launch runs a job under a guard.
func launch(j job, orders <-chan order, started func()) result {
	adoptOrphans()
	guard, line, err := startGuard()
	if err != nil {
		return failure(exitf(exitOS, "cannot start the command's guard: %v", err))
	}
	defer line.Close()
	go func() {
		// A write fails only if the guard has gone, which the read below reports.
		out := gob.NewEncoder(line)
		_ = out.Encode(j)
		for o := range orders {
			_ = out.Encode(o)
		}
	}()
	for in := gob.NewDecoder(line); ; started() {
		var r report
		if in.Decode(&r) != nil {
			break
		}
		if !r.Started {
			_ = guard.Wait()
			return r.Result
		}
	}
	_ = guard.Wait()
	for orphans := new(tree); !orphans.empty(); time.Sleep(lookEvery) {
		orphans.kill()
	}
	if status := guard.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return resultOf(status)
	}
	return failure(exitf(exitOS, "the command's guard failed: %v", guard.ProcessState))
}

// startGuard passes the guard's end of the line under its own number, so that
// every descriptor that the caller passed reaches the command.
func startGuard() (*exec.Cmd, *os.File, error) {
	self, err := executable()
	if err != nil {
		return nil, nil, err
	}
	syscall.ForkLock.RLock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, err
	}
	defer syscall.Close(fds[1])
	guard := &exec.Cmd{Path: self, Args: []string{guardName, strconv.Itoa(fds[1])}, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	return guard, os.NewFile(uintptr(fds[0]), guardName), guard.Start()
}

// serveAsGuard does not return if this process is a guard.
func serveAsGuard() {
	if !isGuard() {
		return
	}
	fd, err := strconv.Atoi(os.Args[1])
	if err != nil {
		os.Exit(exitUsage)
	}
	syscall.CloseOnExec(fd)
	line := os.NewFile(uintptr(fd), guardName)
	adoptOrphans()

	var j job
	in := gob.NewDecoder(line)
	if in.Decode(&j) != nil {
		os.Exit(exitOS)
	}
	orders := make(chan order)
	go func() {
		defer close(orders)
		for {
			var o order
			if in.Decode(&o) != nil {
				return
			}
			orders <- o
		}
	}()
	// A write fails only if nobody is left to tell.
	out := gob.NewEncoder(line)
	started := func() { _ = out.Encode(report{Started: true}) }
	_ = out.Encode(report{Result: supervise(j, orders, started, surviveSignals())})
	os.Exit(0)
}

// surviveSignals catches what the group is sent; ignoring it would be inherited
// by the command. Before this call such a signal ends the guard, and the command
// never starts. It returns a way to ask, once, for one that asked the group to end.
func surviveSignals() (caughtItself func() received) {
	caught, dropped := make(chan os.Signal, 64), make(chan os.Signal, 1)
	notify(caught)
	notify(dropped)
	signal.Notify(dropped, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU)
	return func() (last received) {
		signal.Stop(caught) // returns once those on their way have arrived
		close(caught)
		for sig := range caught {
			if r := (received{Number: sig.(syscall.Signal), ByGroup: true}); r.ends() {
				last = r
			}
		}
		return last
	}
}
