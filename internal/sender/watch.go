package sender

import (
	"sync"
	"time"
)

// A watch times one batch after another. Its timer stays set between them,
// since setting it for each would wake a thread for each.
type watch struct {
	timeout time.Duration
	overdue func([]Op)

	mu    sync.Mutex // It guards the rest.
	batch []Op       // It is nil unless one is in flight.
	began time.Time
	timer *time.Timer
	armed bool
}

func (w *watch) begin(batch []Op) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.batch, w.began = batch, time.Now()
	if !w.armed {
		w.armed, w.timer = true, time.AfterFunc(w.timeout, w.check)
	}
}

// end reports false if the batch has gone to overdue.
func (w *watch) end() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	inTime := w.batch != nil
	w.batch = nil
	return inTime
}

func (w *watch) check() {
	w.mu.Lock()
	batch, left := w.batch, w.timeout-time.Since(w.began)
	if w.armed = batch != nil && left > 0; w.armed {
		w.timer.Reset(left)
		w.mu.Unlock()
		return
	}
	w.batch = nil
	w.mu.Unlock()
	if batch != nil {
		w.overdue(batch)
	}
}

func (w *watch) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.armed {
		w.timer.Stop()
	}
}
