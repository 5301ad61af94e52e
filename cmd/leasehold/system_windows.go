package main

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"unsafe"
)

// Windows needs no guard: a job object holds the command and its children, and
// the system kills them if leasehold dies.

func serveAsGuard()   {}
func dieOfInterrupt() {}

func checkScript(string) *exit { return nil }

func launch(j job, orders <-chan order, started func()) result {
	return supervise(j, orders, started, func() received { return received{} })
}

// relaySignals catches the console's events, which reach the command directly.
func relaySignals() (signals <-chan received, stop func()) {
	caught, out := make(chan os.Signal, 1), make(chan received, 1)
	signal.Notify(caught, os.Interrupt, syscall.SIGTERM)
	go func() {
		for sig := range caught {
			select {
			case out <- received{Number: sig.(syscall.Signal), ByGroup: true}:
			default:
			}
		}
	}()
	return out, func() {
		signal.Stop(caught)
		close(caught)
	}
}

var (
	kernel32        = syscall.NewLazyDLL("kernel32.dll")
	createJob       = kernel32.NewProc("CreateJobObjectW")
	assignToJob     = kernel32.NewProc("AssignProcessToJobObject")
	setJobInfo      = kernel32.NewProc("SetInformationJobObject")
	queryJobInfo    = kernel32.NewProc("QueryInformationJobObject")
	terminateJob    = kernel32.NewProc("TerminateJobObject")
	ntResumeProcess = syscall.NewLazyDLL("ntdll.dll").NewProc("NtResumeProcess")
)

const (
	createSuspended      = 0x4
	killOnJobClose       = 0x2000
	basicAccountingClass = 1
	extendedLimitsClass  = 9
)

// extendedLimits is JOBOBJECT_EXTENDED_LIMIT_INFORMATION: 112 bytes on a 32-bit
// system, and 144 on a 64-bit one.
type extendedLimits struct {
	_     [2]int64
	flags uint32
	_     [60 + 8*unsafe.Sizeof(uintptr(0))]byte
}

// basicAccounting is JOBOBJECT_BASIC_ACCOUNTING_INFORMATION.
type basicAccounting struct {
	_      [4]int64
	_      [2]uint32
	active uint32
	_      uint32
}

// A tree is the command and all that descends from it.
type tree struct {
	job   uintptr
	ended chan result
}

func startTree(j job) (*tree, error) {
	handle, _, err := createJob.Call(0, 0)
	if handle == 0 {
		return nil, err
	}
	t := &tree{job: handle, ended: make(chan result, 1)}
	// It starts suspended, so that it has no child before it is in the job.
	cmd := &exec.Cmd{Path: j.Path, Args: j.Args, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{CreationFlags: createSuspended}}
	if err = t.limit(killOnJobClose); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.close()
		return nil, err
	}
	if err := t.admit(cmd.Process.Pid); err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		t.close()
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // the status tells
		t.ended <- result{Status: cmd.ProcessState.ExitCode()}
	}()
	return t, nil
}

// admit puts a suspended process in the job, and lets it run. Its id cannot
// have passed to another, since the Cmd still has a handle to it.
func (t *tree) admit(pid int) error {
	const setQuota, suspendResume = 0x100, 0x800
	handle, err := syscall.OpenProcess(syscall.PROCESS_TERMINATE|setQuota|suspendResume, false, uint32(pid))
	if err != nil {
		return err
	}
	defer syscall.CloseHandle(handle)
	process := uintptr(handle)
	if ok, _, err := assignToJob.Call(t.job, process); ok == 0 {
		return err
	}
	if status, _, _ := ntResumeProcess.Call(process); uint32(status) != 0 {
		return fmt.Errorf("resuming it failed with status %#x", uint32(status))
	}
	return nil
}

func (t *tree) limit(flags uint32) error {
	info := extendedLimits{flags: flags}
	if ok, _, err := setJobInfo.Call(t.job, extendedLimitsClass, uintptr(unsafe.Pointer(&info)), unsafe.Sizeof(info)); ok == 0 {
		return err
	}
	return nil
}

func (t *tree) pass(received) {}

// terminate kills, since Windows has no gentler way to end any program.
func (t *tree) terminate() { t.kill() }
func (t *tree) kill()      { _, _, _ = terminateJob.Call(t.job, 1) }

func (t *tree) empty() bool {
	var info basicAccounting
	_, _, _ = queryJobInfo.Call(t.job, basicAccountingClass, uintptr(unsafe.Pointer(&info)), unsafe.Sizeof(info), 0)
	return info.active == 0
}

// close lets go of what the command has left running.
func (t *tree) close() {
	_ = t.limit(0)
	_ = syscall.CloseHandle(syscall.Handle(t.job))
}
