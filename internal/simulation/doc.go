// Package simulation has the property tests. They run real Clients against the real
// script, in virtual time, over links that drop, delay, repeat and reorder requests,
// replies and messages. Replicas lag and take over, and servers restart empty.
//
// A run follows from its seed. The rules that each must keep are in rules_test.go.
package simulation
