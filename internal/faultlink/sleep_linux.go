package faultlink

import (
	"os"
	"syscall"
	"time"
	"unsafe"
)

const clockMonotonic = 1

// fineTimer is a timerfd read through the network poller, so it neither spins
// nor takes up a thread.
type fineTimer struct {
	fd   uintptr
	file *os.File
}

// wait sleeps for d, which is positive, and reports whether it could.
func (t *fineTimer) wait(d time.Duration) bool {
	if t.file == nil {
		fd, _, errno := syscall.RawSyscall(syscall.SYS_TIMERFD_CREATE, clockMonotonic, syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
		if errno != 0 {
			return false
		}
		t.fd, t.file = fd, os.NewFile(fd, "timerfd")
	}
	spec := struct{ interval, value syscall.Timespec }{value: syscall.NsecToTimespec(int64(d))}
	if _, _, errno := syscall.RawSyscall6(syscall.SYS_TIMERFD_SETTIME, t.fd, 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0); errno != 0 {
		return false
	}
	var expirations [8]byte
	_, err := t.file.Read(expirations[:])
	return err == nil
}

func (t *fineTimer) close() {
	if t.file != nil {
		_ = t.file.Close()
	}
}
