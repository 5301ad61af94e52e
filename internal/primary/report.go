package primary

import (
	"strconv"
	"strings"
	"time"
)

// A Report is what one script call saw of its server; see lua/primary.lua.
type Report struct {
	// Denied is the error that INFO gave, if it did.
	Denied string
	// Info is the text of INFO replication.
	Info string
	// Closed is set if the call granted nothing because of what it saw.
	Closed bool
	// Key is where the server keeps its Record, or is empty if it can keep none.
	// Record is the text found there.
	Key, Record string
	// GraceLeft is positive during a grace.
	GraceLeft time.Duration
	// Sentinels is how many watch the server. It is 0 if they were not counted, and
	// -1 if counting them is denied.
	Sentinels int
	// Details has more of INFO, if the client did not know the server.
	Details string
}

// Field returns a value from the text of INFO, or "".
func Field(info, name string) string {
	for rest := info; ; {
		i := strings.Index(rest, name)
		if i < 0 {
			return ""
		}
		starts := i == 0 || rest[i-1] == '\n'
		if rest = rest[i+len(name):]; starts && strings.HasPrefix(rest, ":") {
			value, _, _ := strings.Cut(rest[1:], "\n")
			return strings.TrimSuffix(value, "\r")
		}
	}
}

// number returns -1 for text that is not a number.
func number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return -1
	}
	return n
}

// A view is INFO replication, parsed.
type view struct {
	id string // The replication id.
	// formerID is the id of the stream that the server followed before it became a
	// primary, or is empty.
	formerID string
	offset   int64
	// hadReplica is set if a replica has been here within the last hour or so.
	hadReplica bool
	connected  int
	replicas   []replica
}

type replica struct {
	addr   string
	online bool
	offset int64
	lag    int64 // Whole seconds since its last acknowledgement.
}

// following reports whether the replica has shown within the last 2 s that it
// follows this server. One that is still loading is online, at offset 0.
//
// Redis works out the lag from two clocks, so it is -1 now and then. Anything lower
// means that the time has stepped back, and says nothing of the replica.
func (r replica) following() bool { return r.online && r.offset > 0 && r.lag >= -1 && r.lag <= 1 }

// parseView also reports whether the text has all that the rules need.
func parseView(info string) (v view, understood bool) {
	v.id, v.offset = Field(info, "master_replid"), number(Field(info, "master_repl_offset"))
	if former := Field(info, "master_replid2"); strings.Trim(former, "0") != "" {
		v.formerID = former
	}
	v.hadReplica, v.connected = Field(info, "repl_backlog_active") == "1", int(number(Field(info, "connected_slaves")))
	understood = v.id != "" && v.offset >= 0 && v.connected >= 0
	for i := range v.connected {
		r, ok := parseReplica(Field(info, "slave"+strconv.Itoa(i)))
		v.replicas, understood = append(v.replicas, r), understood && ok
	}
	return v, understood
}

// parseReplica reads "ip=10.0.0.2,port=6379,state=online,offset=42,lag=0".
func parseReplica(line string) (r replica, understood bool) {
	var ip, port, state, lag string
	r.offset = -1
	for pair := range strings.SplitSeq(line, ",") {
		switch name, value, _ := strings.Cut(pair, "="); name {
		case "ip":
			ip = value
		case "port":
			port = value
		case "state":
			state = value
		case "offset":
			r.offset = number(value)
		case "lag":
			lag = value
		}
	}
	seconds, err := strconv.ParseInt(lag, 10, 64)
	understood = state != "" && r.offset >= 0 && err == nil
	r.addr, r.lag, r.online = Address(ip, port), seconds, understood && state == "online"
	// Redis lists a replica only once it has begun to send it a copy.
	return r, understood || line == ""
}

// following counts the replicas that follow.
func (v view) following() (n int) {
	for _, r := range v.replicas {
		if r.following() {
			n++
		}
	}
	return n
}

// replicated returns the offset that each of n replicas has reached, or -1 if
// there are not so many.
func (v view) replicated(n int) int64 {
	if len(v.replicas) < n {
		return -1
	}
	least := v.offset
	for _, r := range v.replicas {
		if !r.online || r.offset <= 0 {
			return -1
		}
		least = min(least, r.offset)
	}
	return least
}
