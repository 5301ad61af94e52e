// Package simulation has the property tests. They run real Clients against the real
// script, in virtual time, over links that drop, delay, repeat and reorder requests,
// replies and messages. Each run follows from its seed.
package simulation
