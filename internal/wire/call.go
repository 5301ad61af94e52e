package wire

// HeaderSize is how many arguments of a script call come before those of its operations.
const HeaderSize = 6

// A Mode is a set of instructions for a whole script call. Each travels as the letter
// at its place in modeLetters.
type Mode uint16

const modeLetters = "grsxnciku"

// The modes.
const (
	Guard      Mode = 1 << iota // Report on the server, and grant nothing if it is closed.
	Identify                    // Report only INFO replication.
	Count                       // Add the number of sentinels to the report.
	Closed                      // Grant nothing, since the client knows of a grace.
	NoInfo                      // Do not ask for INFO, which is of no use here.
	Crowded                     // Leave the records of plain grants for later.
	Importing                   // The slot is still arriving, so name one key at a time.
	OnNode                      // The server is a node of a cluster, so keep notices within its shard.
	Undeclared                  // The keys are of several slots, and come as the last arguments.
)

// modeTexts has each Mode ready as an argument, so that a call allocates none.
var modeTexts = func() (texts [1 << len(modeLetters)]any) {
	for m := range texts {
		text := ""
		for i := range modeLetters {
			if m&(1<<i) != 0 {
				text += modeLetters[i : i+1]
			}
		}
		texts[m] = text
	}
	return texts
}()

// Arg returns the Mode as the first argument of a call.
func (m Mode) Arg() any { return modeTexts[m] }
