package wire

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// A LockState is what Peek or Inspect found. Only Peek gives Used, and only
// Inspect gives Owners.
type LockState struct {
	Shape
	Used   int64
	Owners []Record // The holders come first, then the waiters in order.
}

// A Record describes a holder or a waiter. An owner that has no record in Redis
// has only an id, a depth and its time left.
type Record struct {
	Owner          string
	Depth          int // It is 0 for a waiter.
	Weight         int64
	Reader, Kept   bool
	Host, Label    string
	PID            int
	Age, Remaining time.Duration
}

// readInspect reads the reply of inspect in lua/manage.lua.
func readInspect(r Reply, f Fields) Reply {
	const header, perOwner = 3, 5
	now, mode := f.Number(1), f.Text(2)
	r.Lock, r.Holder = &LockState{Shape: Shape{Mutex, 1}}, f.Text(header)
	if mode != "" {
		r.Lock.Shape = Shape{RWMutex, Writer}
	}
	for row := range slices.Chunk(f[min(header, len(f)):], perOwner) {
		o := Record{Owner: row.Text(0), Depth: int(number(row.Text(1))), Remaining: clock.Millis(number(row.Text(2)))}
		o.Reader = mode != "" && !strings.HasSuffix(o.Owner, ":write")
		// A record is: state token seq stamp since weight shape pid host \n label.
		head, label, _ := strings.Cut(row.Text(4), "\n")
		if words := strings.SplitN(head, " ", 9); len(words) == 9 {
			shape, since := parseShape(words[6]), cmp.Or(number(row.Text(3)), number(words[4]))
			o.Kept, o.Weight, o.PID, o.Host, o.Label = words[0] == "k", number(words[5]), int(number(words[7])), words[8], label
			o.Age, o.Reader = clock.Millis(max(now-since, 0)), shape.Kind == RWMutex && o.Weight < shape.Size
			r.Lock.Shape = shape
		}
		r.Bare = r.Bare || o.Depth > 0 && o.PID == 0
		r.Lock.Owners = append(r.Lock.Owners, o)
	}
	return r
}
