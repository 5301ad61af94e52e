package main

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"syscall"
)

// executable still works after an upgrade has replaced the file during the wait.
func executable() (string, error) { return "/proc/self/exe", nil }

// adoptOrphans keeps descendants traceable when their parents end.
func adoptOrphans() {
	const setChildSubreaper = 36
	_, _, _ = syscall.RawSyscall(syscall.SYS_PRCTL, setChildSubreaper, 1, 0)
}

func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

// processes returns the parent of each living process.
func processes() map[int]int {
	parents := map[int]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// pid (name) state parent, and 16 fields on the number of threads. A
		// process whose first thread has ended shows as a zombie while others run.
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
		if len(fields) > 17 && (string(fields[0]) != "Z" || string(fields[17]) != "1") {
			parents[pid], _ = strconv.Atoi(string(fields[1]))
		}
	}
	return parents
}
