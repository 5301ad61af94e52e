package wire

import (
	"strconv"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// A Notice is the script's message to one waiter. It is only a hint: a waiter
// that hears nothing still checks in.
type Notice struct {
	Owner string
	// Reservation is set if the lock has been set aside for the waiter.
	Reservation *Reservation
	// Due is otherwise the time until a lease ends that keeps the waiter out.
	Due time.Duration
}

// A Reservation is the lock, set aside for the head of the queue.
type Reservation struct {
	Owner string
	// Sent is when the waiter sent its latest check-in. The reservation lasts for
	// Place from then.
	Sent  clock.Instant
	Token int64
	// Server is the replication id of the server that made it, or is empty if unknown.
	Server string
}

// Stamp is an instant as it travels to Redis, to come back in a Reservation. Its
// leading zero asks for the Reservation's Server, which older clients could not read.
func Stamp(i clock.Instant) string {
	return string(strconv.AppendInt(append(make([]byte, 0, 20), '0'), time.Duration(i).Milliseconds(), 10))
}

// ParseNotice reads "<owner> offer <stamp> <token> [<server>]" or "<owner> look <milliseconds> 0".
func ParseNotice(payload string) (n Notice, ok bool) {
	words := strings.Split(payload+" ", " ")
	if len(words) < 5 {
		return n, false
	}
	ms, errMillis := strconv.ParseInt(words[2], 10, 64)
	token, errToken := strconv.ParseInt(words[3], 10, 64)
	if n.Owner = words[0]; words[1] == "offer" {
		n.Reservation = &Reservation{Owner: n.Owner, Sent: clock.Instant(clock.Millis(ms)), Token: token, Server: words[4]}
	} else {
		n.Due = clock.Millis(ms)
	}
	return n, errMillis == nil && errToken == nil
}
