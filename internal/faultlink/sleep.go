package faultlink

import (
	"context"
	"time"
)

// fineSleep is the longest sleep that is left to the precise timer, which
// cannot be interrupted.
const fineSleep = 5 * time.Millisecond

// sleeper sleeps more precisely than the runtime's timers, which round up to a
// millisecond when the process is idle. It belongs to one goroutine.
type sleeper struct{ fineTimer }

func (s *sleeper) sleep(ctx context.Context, d time.Duration) {
	if d <= 0 || d <= fineSleep && s.wait(d) {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
