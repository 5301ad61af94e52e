// Package history checks with porcupine that recorded holds are ones that a
// correct lock could have granted.
package history

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
)

// A Hold is a span in which one owner was entitled to Weight of a name's Size:
// 1 of 1 for a mutex, all of it for a writer. Times are on one clock for all.
type Hold struct {
	Name         string
	Owner        string
	Weight, Size int
	Token        int64 // 0 if it has none
	Start, End   time.Duration
}

func (h Hold) String() string {
	return fmt.Sprintf("%s had %d of %d from %v to %v with token %d", h.Owner, h.Weight, h.Size, h.Start, h.End, h.Token)
}

// A Violation is a hold that should not have been granted.
type Violation struct {
	Hold Hold
	// Beside is who had the name at the time. If they left room for the hold,
	// its token did not rise.
	Beside []Hold
	// Token is the highest before the hold's.
	Token int64
}

// Overlap reports whether the hold did not fit beside the others.
func (v Violation) Overlap() bool {
	used := v.Hold.Weight
	for _, h := range v.Beside {
		used += h.Weight
	}
	return used > v.Hold.Size
}

func (v Violation) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s: %v, after token %d", v.Hold.Name, v.Hold, v.Token)
	for _, h := range v.Beside {
		fmt.Fprintf(&text, "\n\twhile %v", h)
	}
	return text.String()
}

// window is about how many holds porcupine sees at once. Its memory grows with
// the square of that.
const window = 1000

// Check returns the first violation in each stretch of each name's history.
func Check(holds []Hold) (violations []Violation) {
	byName := map[string][]Hold{}
	for _, h := range holds {
		byName[h.Name] = append(byName[h.Name], h)
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		holds := byName[name]
		slices.SortFunc(holds, func(a, b Hold) int { return cmp.Compare(a.Start, b.Start) })
		// Each stretch starts from the highest token so far, and with the holds
		// that are still open.
		var (
			token int64
			open  []Hold
		)
		for stretch := range slices.Chunk(holds, window) {
			open = slices.DeleteFunc(open, func(h Hold) bool { return h.End < stretch[0].Start })
			if v, found := check(token, open, stretch); found {
				violations = append(violations, v)
			}
			open, token = append(open, stretch...), max(token, highest(stretch))
		}
	}
	return violations
}

func highest(holds []Hold) (token int64) {
	for _, h := range holds {
		token = max(token, h.Token)
	}
	return token
}

type state struct {
	used  int
	token int64
}

type step struct {
	hold    *Hold
	release bool
}

func next(before, input, _ any) (bool, any) {
	s, in := before.(state), input.(step)
	h := in.hold
	if in.release {
		return s.used >= h.Weight, state{s.used - h.Weight, s.token}
	}
	return s.used+h.Weight <= h.Size && (h.Token == 0 || h.Token > s.token), state{s.used + h.Weight, max(s.token, h.Token)}
}

// check gives each grant and release one instant, the one at which the owner
// began and ceased to rely on the hold. That leaves porcupine no room to
// explain an overlap away.
func check(token int64, open, stretch []Hold) (Violation, bool) {
	first := state{token: token}
	var ops []porcupine.Operation
	add := func(s step, at time.Duration) {
		ops = append(ops, porcupine.Operation{Input: s, Call: int64(at), Return: int64(at)})
	}
	for i, h := range open {
		first.used += h.Weight
		add(step{&open[i], true}, h.End)
	}
	for i, h := range stretch {
		add(step{&stretch[i], false}, h.Start)
		add(step{&stretch[i], true}, h.End)
	}
	model := porcupine.Model{Init: func() any { return first }, Step: next}
	if porcupine.CheckOperations(model, ops) {
		return Violation{}, false
	}

	// The culprit is the first grant that the longest legal order lacks.
	_, info := porcupine.CheckOperationsVerbose(model, ops, 0)
	var legal []porcupine.Operation
	for _, order := range info.PartialLinearizationsOperations()[0] {
		if len(order) > len(legal) {
			legal = order
		}
	}
	granted := 0
	for _, op := range legal {
		if !op.Input.(step).release {
			granted++
		}
	}
	v := Violation{Hold: stretch[granted], Token: max(token, highest(stretch[:granted]))}
	v.Beside = slices.DeleteFunc(slices.Concat(open, stretch[:granted]), func(h Hold) bool { return h.End <= v.Hold.Start })
	return v, true
}
