//go:build unix

package faultrun

import (
	"context"
	"sync/atomic"
	"time"
)

// A pulse tells a process that it has been frozen. When it thaws, its contexts
// look alive until their timers have had a chance to run.
type pulse struct{ last, thawed atomic.Int64 }

const (
	missedPulse = time.Second // shorter than any freeze
	wakingUp    = 500 * time.Millisecond
)

func (p *pulse) beat(ctx context.Context) {
	for ctx.Err() == nil {
		at := now()
		if last := time.Duration(p.last.Load()); last != 0 && at-last > missedPulse {
			p.thawed.Store(int64(at))
		}
		p.last.Store(int64(at))
		time.Sleep(50 * time.Millisecond)
	}
}

// awakeSince reports whether the process has been running since some time before at.
func (p *pulse) awakeSince(at time.Duration) bool {
	return now()-time.Duration(p.last.Load()) < missedPulse && at-time.Duration(p.thawed.Load()) > wakingUp
}
