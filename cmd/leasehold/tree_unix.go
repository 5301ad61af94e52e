//go:build unix

package main

import (
	"errors"
	"os"
	"slices"
	"syscall"
)

// A tree is the command and all that descends from this process.
type tree struct {
	command int
	ended   chan result
	// known keeps track of orphans where the system hands them to init.
	known []int
}

func startTree(j job) (*tree, error) {
	// The guard catches the group's signals too, but Go may hand it one only after
	// the command has ended over it. A witness has died of it by then.
	w := startWitness("HUP", "USR1", "USR2", "ALRM")
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: dieWithParent()}
	pid, err := syscall.ForkExec(j.Path, j.Args, attr)
	// A script with no #! line is a shell's, as it is for flock and env.
	if errors.Is(err, syscall.ENOEXEC) && isText(j.Path) {
		pid, err = syscall.ForkExec("/bin/sh", slices.Concat([]string{"sh", "--", j.Path}, j.Args[1:]), attr)
	}
	if err != nil {
		w.dismiss()
		return nil, err
	}
	t := &tree{command: pid, ended: make(chan result, 1)}
	go t.reap(w)
	return t, nil
}

// reap collects the command and adopted orphans, until there are none. The
// command's result waits for the witness, which tells whether the group was asked to end.
func (t *tree) reap(w *witness) {
	var (
		ended   *result
		byGroup syscall.Signal
	)
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return
		case pid == t.command:
			r := resultOf(status)
			if ended = &r; w != nil {
				w.letGo()
			}
		case w != nil && pid == w.cmd.Process.Pid:
			byGroup, w = resultOf(status).Signal, nil
		}
		if ended != nil && w == nil {
			if r := (received{Number: byGroup, ByGroup: true}); r.ends() {
				ended.Asked = r
			}
			t.ended <- *ended
			ended = nil
		}
	}
}

func resultOf(status syscall.WaitStatus) result {
	if status.Signaled() {
		return result{Status: exitSignal + int(status.Signal()), Signal: status.Signal()}
	}
	return result{Status: status.ExitStatus()}
}

// pass gives the command a signal, unless it has had it with the group.
func (t *tree) pass(r received) {
	theirs, _ := syscall.Getpgid(t.command)
	if ours, _ := syscall.Getpgid(0); !r.ByGroup || theirs != ours {
		if r.ends() {
			t.members() // while the command's children can still be traced
		}
		_ = syscall.Kill(t.command, r.Number)
	}
}

// terminate also continues what is suspended, so that it can act.
func (t *tree) terminate() { t.signal(syscall.SIGTERM, syscall.SIGCONT) }
func (t *tree) kill()      { t.signal(syscall.SIGKILL) }
func (t *tree) close()     {}

// empty leaves out another user's processes, which nothing here could end.
func (t *tree) empty() bool {
	return !slices.ContainsFunc(t.members(), func(pid int) bool { return syscall.Kill(pid, 0) == nil })
}

func (t *tree) signal(signals ...syscall.Signal) {
	for _, pid := range t.members() {
		for _, sig := range signals {
			_ = syscall.Kill(pid, sig) // it may have ended meanwhile
		}
	}
}

// members returns the living, parents before their children.
func (t *tree) members() []int {
	parents := processes()
	children := map[int][]int{}
	for pid, parent := range parents {
		children[parent] = append(children[parent], pid)
	}
	// The command counts even where processes cannot be listed.
	if _, listed := parents[os.Getpid()]; !listed && t.command != 0 {
		return []int{t.command}
	}
	queue, seen := slices.Concat(children[os.Getpid()], t.known), map[int]bool{}
	t.known = nil
	for i := 0; i < len(queue); i++ {
		pid := queue[i]
		if _, alive := parents[pid]; alive && !seen[pid] {
			seen[pid], t.known, queue = true, append(t.known, pid), append(queue, children[pid]...)
		}
	}
	return t.known
}
