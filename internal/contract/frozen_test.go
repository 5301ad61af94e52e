//go:build unix

package contract

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// freeze returns once the process has stopped, which is later than the signal is sent.
func (p *childProcess) freeze() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	eventually(p.t, "the process has stopped", func() bool {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED|syscall.WNOHANG, nil)
		return err == nil && pid != 0
	})
}

func (p *childProcess) thaw() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGCONT))
}

func TestAFrozenHolderWakesToFindItsLockLost(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		holder := s.spawn(childJob{}).says("holds")
		holder.freeze()
		s.rival().enter().release()

		_, err := fmt.Fprintln(holder.input, "unlock")
		require.NoError(t, err)
		holder.thaw()
		holder.says("lost: true true true")
		assert.Empty(t, s.storedKeys())
	})
}

func TestAFrozenWaiterWakesToAStaleOfferAndWaitsOn(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		b := s.rival()
		_, h := b.hold(longLease)
		waiter := s.spawn(childJob{}).says("waits")
		s.awaitListener()
		waiter.freeze()
		b.release(h)
		next := b.enter()

		waiter.thaw()
		eventually(t, "it has a new place", func() bool {
			require.Empty(t, waiter.lines)
			return s.rdb.Exists(t.Context(), b.keys[0]+":queue").Val() == 1
		})
		next.release()
		waiter.says("holds")
	})
}
