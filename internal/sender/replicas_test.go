package sender

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestARestartedServerIsNotProbedForGood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &replication{fixed: AutoReplicas, histories: map[string]*history{}}
		r.observe("before", true, false)
		r.observe("after", false, false)
		assert.Equal(t, 1, r.plan().need, "it may have been deposed")

		for range 120 {
			time.Sleep(time.Second)
			r.observe("after", false, false)
		}
		assert.Equal(t, plan{}, r.plan())
	})
}
