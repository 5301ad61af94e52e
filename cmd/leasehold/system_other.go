//go:build unix && !linux

package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

func executable() (string, error)         { return os.Executable() }
func adoptOrphans()                       {}
func dieWithParent() *syscall.SysProcAttr { return nil }

// processes returns the parent of each living process.
func processes() map[int]int {
	parents := map[int]int{}
	ps := exec.Command("/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat=")
	out, _ := ps.Output() // the wait fails if the tree has reaped it first
	for line := range strings.Lines(string(out)) {
		var (
			pid, parent int
			state       string
		)
		if _, err := fmt.Sscan(line, &pid, &parent, &state); err == nil && state[0] != 'Z' && pid != ps.Process.Pid {
			parents[pid] = parent
		}
	}
	return parents
}
