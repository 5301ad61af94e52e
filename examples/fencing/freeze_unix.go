//go:build unix

package main

import (
	"os"
	"syscall"
)

func setFrozen(p *os.Process, frozen bool) error {
	signal := syscall.SIGCONT
	if frozen {
		signal = syscall.SIGSTOP
	}
	return p.Signal(signal)
}
