// Package testhook lets leaseholdtest do what the public API must not offer.
package testhook

// DropMinHold makes the Unlock of a *leasehold.Hold free its lock at once, whatever
// is left of MinHold. The root package sets it.
var DropMinHold func(hold any)
