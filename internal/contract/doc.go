// Package contract is the black-box suite. Each test is named after a promise of
// docs/guarantees.md, and runs through the public API for each kind of lock on
// each way to deploy Redis.
package contract
