// Package faultrun has clients in several processes lock, work and unlock while
// servers and clients fail, and checks that no two live holds overlap, that
// permits never exceed the size, that tokens rise, that no released lock comes
// back, and that progress resumes after each fault. It reports how long calls
// failed or were delayed, beside a plain SET NX.
//
// By default each topology meets each of its faults once. The soak goes on
// until it has a million operations and 200 faults, and prints its figures:
//
//	go test ./faultrun -run TestFaultRun -v -timeout 30m -soak 1
//
// -soak 0.1 is a tenth of that. -seed picks the order of the faults, their
// victims, their lengths and the clients' choices; the scheduler does the rest.
// -faults picks faults by name.
//
// A hold is live from when its lock call returns until Unlock is called, or
// until it is lost or its last Hold.Until passes. So a client that is killed or
// frozen keeps its claim for as long as it was promised. In a fault that can lose
// grants, such as a failover, a hold is live only until its context ends.
//
// The runs leave out only what docs/guarantees.md excludes: work that ignores
// its context, ForceUnlock, eviction, clocks that jump, and a client that is
// wired for good to a primary that has been replaced.
package faultrun
