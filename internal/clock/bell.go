package clock

import "time"

// A Bell wakes one goroutine. It may ring for no reason, so whoever it wakes
// checks what it was waiting for.
type Bell struct {
	C     chan struct{}
	alarm *time.Timer
	at    Instant
}

// NewBell returns a Bell that has not rung.
func NewBell() Bell { return Bell{C: make(chan struct{}, 1)} }

// Ring rings the bell that has this channel, and never blocks.
func Ring(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// RingBy has the bell ring no later than at. An alarm that is set for an earlier
// time stays, since setting one costs more than waking in vain.
func (b *Bell) RingBy(at, now Instant) {
	if now < b.at && b.at <= at {
		return
	}
	b.at = at
	if c := b.C; b.alarm == nil {
		b.alarm = time.AfterFunc(at.Sub(now), func() { Ring(c) })
	} else {
		b.alarm.Reset(at.Sub(now))
	}
}

// Silence stops the alarm.
func (b *Bell) Silence() {
	if b.at = 0; b.alarm != nil {
		b.alarm.Stop()
	}
}
