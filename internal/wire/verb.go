// Package wire is what the Go side and the script in lua/ say to each other: the
// verbs and their rules, terms, replies, messages and key names. It does no I/O.
package wire

// A Verb is a function of the script, with the rules for sending it. The zero
// values of Resend, Vote and Promise are the cautious ones. That of Admits is not.
type Verb struct {
	Name    string
	Resend  Resend
	Vote    Vote
	Promise Promise
	// Admits is set if the verb lets a new holder in, which a new primary must not do at first.
	Admits bool
	// Owned is set if the verb is about a lease that its owner already has. A key
	// that is not a lock then means that the owner is gone.
	Owned bool
	// OneKey is set if the lock's hash is all that the verb must find, so that it
	// can follow that key while a cluster slot migrates.
	OneKey bool

	// read returns the reply with the fields that this verb gives after its code.
	read func(Reply, Fields) Reply
}

// The verbs. The heading of each in lua/ gives its arguments, keys and replies.
var (
	Take      = &Verb{Name: "take", Resend: WhileWanted, Vote: ForOneHolder, Promise: Trusted, Admits: true, read: readTake}
	Confirm   = &Verb{Name: "take", Resend: WhileWanted, Promise: Trusted, read: readTake}
	Resume    = &Verb{Name: "resume", Resend: WhileWanted, read: readResume}
	Renew     = &Verb{Name: "renew", Resend: WhileWanted, Promise: WithTTL, Owned: true, OneKey: true, read: readRenew}
	Depth     = &Verb{Name: "depth", Resend: WhileWanted, Promise: WithTTL, Owned: true}
	Release   = &Verb{Name: "release", Resend: UntilDone, Vote: AnyMajority, Promise: Nothing, Owned: true, read: readRelease}
	Peek      = &Verb{Name: "peek", Resend: WhileWanted, Vote: SameHolder, Promise: Nothing, read: readPeek}
	Inspect   = &Verb{Name: "inspect", Resend: WhileWanted, Vote: SameHolder, Promise: Nothing, read: readInspect}
	Wanted    = &Verb{Name: "wanted", Resend: WhileWanted, Vote: AnyMajority, Promise: Nothing}
	Break     = &Verb{Name: "force", Resend: OnlyIfUnsent, Vote: AnyMajority, Promise: Nothing}
	Force     = &Verb{Name: "force", Resend: OnlyIfUnsent, Vote: LookFirst, Promise: Nothing}
	LatchSet  = &Verb{Name: "latchset", Resend: WhileWanted}
	LatchDown = &Verb{Name: "latchdown", Resend: WhileWanted}
	LatchRead = &Verb{Name: "latchread", Resend: WhileWanted, Promise: Nothing, read: readLatch}
	Look      = &Verb{Name: "look", Resend: WhileWanted, Promise: Nothing, OneKey: true}
	Edit      = &Verb{Name: "record", Resend: WhileWanted, Promise: Nothing, OneKey: true}
)

// Resend says when a request that has failed is sent again.
type Resend uint8

const (
	// OnlyIfUnsent is for a verb that must not run twice.
	OnlyIfUnsent Resend = iota
	// WhileWanted is for a verb whose second run changes nothing more.
	WhileWanted
	// UntilDone is for a verb that ends its owner. It is worth sending even when
	// its caller has stopped waiting.
	UntilDone
)

// Vote says how a quorum turns its servers' replies into one.
type Vote uint8

const (
	// Decisive needs a majority for yes, or so many against that there can be none.
	Decisive Vote = iota
	// AnyMajority settles once a majority has answered, so a silent server delays nothing.
	AnyMajority
	// ForOneHolder is granted by a majority, and refused by a majority that names
	// one holder. Anything else is a split vote.
	ForOneHolder
	// SameHolder needs a majority that describes one holder, or is split.
	SameHolder
	// LookFirst is never sent as it is. The quorum asks who holds, and breaks those
	// owners by name, since a late request would otherwise remove a successor.
	LookFirst
)

// Promise says when a verb's success is something that its caller relies on,
// and that a failover must therefore not lose unnoticed.
type Promise uint8

const (
	// Awaited is for a verb that has no holder to tell of a loss, so the replicas are waited for.
	Awaited Promise = iota
	// Trusted is for a verb that gives a lease, whose holder is told if a failover loses it.
	Trusted
	// WithTTL is Trusted, for a verb that only checks unless it is given a TTL.
	WithTTL
	// Nothing is for a verb that looks or frees.
	Nothing
)
