//go:build unix

package main

import (
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

var passedOn = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM}

// notify leaves alone what the caller ignores, as nohup does, so that the
// command ignores it too.
func notify(c chan<- os.Signal) {
	for _, sig := range passedOn {
		if !signal.Ignored(sig) {
			signal.Notify(c, sig)
		}
	}
}

// relaySignals catches signals, and finds out whom else each was sent to.
func relaySignals() (signals <-chan received, stop func()) {
	caught, out := make(chan os.Signal, 16), make(chan received, 16)
	quit, done := make(chan struct{}), make(chan struct{})
	notify(caught)
	w := startWitness()
	go func() {
		defer close(done)
		// Pending signals come in any order, so a witness may tell of a later one.
		byGroup := map[syscall.Signal]bool{}
		for {
			select {
			case <-quit:
				w.dismiss()
				return
			case sig := <-caught:
				r, previous := received{Number: sig.(syscall.Signal)}, w
				w = startWitness()
				byGroup[previous.dismiss()] = true
				r.ByGroup = byGroup[r.Number]
				delete(byGroup, r.Number)
				select {
				case out <- r:
				default: // signals that pile up are merged by the system too
				}
			}
		}
	}()
	return out, func() {
		close(quit)
		<-done
	}
}

// A witness is an idle process in the group. Go cannot see who sent a signal,
// but one that has also killed the witness went to the whole group, and has
// reached the command already. It is cat rather than this program, which a kill
// by name would hit too. Where it cannot start it is nil, and sees nothing.
type witness struct {
	cmd   *exec.Cmd
	stdin io.Closer
}

// startWitness starts one that is blind to the signals named.
func startWitness(blindTo ...string) *witness {
	cmd := exec.Command("/bin/sh", append([]string{"-c", `for s; do trap "" $s; done; ulimit -c 0; exec cat`, "sh"}, blindTo...)...)
	cmd.Env = []string{} // the shell's own PATH, and no start-up file
	stdin, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return nil
	}
	return &witness{cmd, stdin}
}

// letGo has the witness end, even if it is suspended.
func (w *witness) letGo() {
	_ = w.stdin.Close()
	_ = w.cmd.Process.Signal(syscall.SIGCONT)
}

// dismiss ends the witness, and returns the signal that did so first, if any.
func (w *witness) dismiss() syscall.Signal {
	if w == nil {
		return 0
	}
	w.letGo()
	_ = w.cmd.Wait()
	return resultOf(w.cmd.ProcessState.Sys().(syscall.WaitStatus)).Signal
}

// dieOfInterrupt is for the calling shell, which goes on with its loop or script
// after Ctrl-C if the program merely exits.
func dieOfInterrupt() {
	signal.Reset(syscall.SIGINT)
	_ = syscall.Kill(os.Getpid(), syscall.SIGINT)
	time.Sleep(time.Second) // the signal may go to another thread
}
