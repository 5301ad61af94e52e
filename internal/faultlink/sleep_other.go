//go:build !linux

package faultlink

import "time"

// fineTimer leaves every sleep to the runtime.
type fineTimer struct{}

func (*fineTimer) wait(time.Duration) bool { return false }

func (*fineTimer) close() {}
