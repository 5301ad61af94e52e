//go:build !unix

package main

import (
	"fmt"
	"time"
)

func processCPU() (time.Duration, error) {
	return 0, fmt.Errorf("%w: CPU time is read only on Unix", errSkipped)
}
