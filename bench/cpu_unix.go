//go:build unix

package main

import (
	"syscall"
	"time"
)

// processCPU returns this process's user and system time.
func processCPU() (time.Duration, error) {
	var usage syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), err
}
