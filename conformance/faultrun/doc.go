// Package faultrun has clients in several processes lock, work and unlock while
// servers and clients fail, and checks that no two live holds overlap, that
// permits never exceed the size, that tokens rise, and that progress resumes
// after each fault.
//
// By default each topology meets each of its faults once. The soak goes on
// until it has a million operations and 200 faults, and prints its figures:
//
//	go test ./faultrun -run TestFaultRun -v -timeout 30m -soak 1
//
// -soak 0.1 is a tenth of that. -seed picks the order of the faults, their
// victims, their lengths and the clients' choices; the scheduler does the rest.
//
// A hold is live from when its lock call returns until Unlock is called, or
// until its last Hold.Until if that comes first. So a client that is killed or
// frozen keeps its claim for as long as it was promised.
//
// The runs leave out only what docs/guarantees.md excludes: work after
// Hold.Until, ForceUnlock, eviction, clocks that jump, the loss of acknowledged
// data, and a client that stays with a deposed primary for over 15 seconds.
package faultrun
