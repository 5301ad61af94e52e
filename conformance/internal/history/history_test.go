package history

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func hold(weight, size int, token int64, start, end time.Duration) Hold {
	return Hold{Name: "n", Weight: weight, Size: size, Token: token, Start: start, End: end}
}

// turns returns n mutex holds with rising tokens, 10 apart.
func turns(n int) (holds []Hold) {
	for i := range n {
		holds = append(holds, hold(1, 1, int64(i+1), time.Duration(10*i), time.Duration(10*i+5)))
	}
	return holds
}

func TestCheckAccepts(t *testing.T) {
	other := hold(1, 1, 0, 0, 9)
	other.Name = "other"
	for name, holds := range map[string][]Hold{
		"turns across stretches":   turns(3 * window),
		"two names at once":        {hold(1, 1, 0, 0, 9), other},
		"permits up to the size":   {hold(2, 3, 0, 0, 9), hold(1, 3, 0, 1, 4), hold(1, 3, 0, 5, 8)},
		"a reader between writers": {hold(9, 9, 5, 0, 1), hold(1, 9, 0, 2, 3), hold(9, 9, 6, 4, 5)},
	} {
		assert.Empty(t, Check(holds), name)
	}
}

func TestCheckCatches(t *testing.T) {
	lingering, stale := turns(window+1), turns(window+1)
	lingering[window-1].End += 6
	stale[window].Token--
	for name, c := range map[string]struct {
		holds   []Hold // the culprit last
		overlap bool
	}{
		"two holders":                    {[]Hold{hold(1, 1, 0, 0, 9), hold(1, 1, 0, 8, 12)}, true},
		"a reader beside a writer":       {[]Hold{hold(9, 9, 0, 0, 9), hold(1, 9, 0, 3, 4)}, true},
		"a permit too many":              {[]Hold{hold(2, 3, 0, 0, 9), hold(1, 3, 0, 1, 9), hold(1, 3, 0, 2, 3)}, true},
		"a token that falls":             {[]Hold{hold(1, 1, 7, 0, 1), hold(1, 1, 6, 2, 3)}, false},
		"two holders across stretches":   {lingering, true},
		"a token twice across stretches": {stale, false},
	} {
		t.Run(name, func(t *testing.T) {
			violations := Check(c.holds)
			require.Len(t, violations, 1)
			assert.Equal(t, c.holds[len(c.holds)-1], violations[0].Hold)
			assert.Equal(t, c.overlap, violations[0].Overlap())
		})
	}
}
