package primary

import (
	"net"
	"slices"
	"strconv"
	"strings"
)

// A Record is what a primary keeps about itself in Redis. It replicates, so a
// promoted replica finds another server's name in it.
type Record struct {
	// ID is the server's replication id, and RunID identifies its process.
	ID, RunID string
	// Former is the RunID of the primary that this one was promoted from, if known.
	Former string
	// Graced is set if the server has had a grace, or is in one.
	Graced bool
	// Replicas and Sentinels are the most that have lately been seen with it.
	Replicas, Sentinels int
	// Addrs are the addresses of its replicas. Sentinels know them by the same.
	Addrs []string
	// Named is the address by which sentinels know the server itself, once that is certain.
	Named string
}

// maxAddrs bounds a Record where replicas keep coming back under new addresses.
const maxAddrs = 16

// Address joins a host and a port as a Record has them.
func Address(host, port string) string { return net.JoinHostPort(host, port) }

// String returns "<id> <run id> <former> <graced> <replicas> <sentinels> <address>...",
// and then "=<named>" if that is known.
func (r Record) String() string {
	words := []string{r.ID, r.RunID, r.Former, strconv.FormatBool(r.Graced), strconv.Itoa(r.Replicas), strconv.Itoa(r.Sentinels)}
	if words = append(words, r.Addrs...); r.Named != "" {
		words = append(words, "="+r.Named)
	}
	return strings.Join(words, " ")
}

// parseRecord returns the zero Record for text that is not one.
func parseRecord(text string) Record {
	w := strings.Split(text, " ")
	if len(w) < 6 {
		return Record{}
	}
	named := ""
	if last := w[len(w)-1]; len(w) > 6 && strings.HasPrefix(last, "=") {
		named, w = last[1:], w[:len(w)-1]
	}
	return Record{
		Named: named, ID: w[0], RunID: w[1], Former: w[2], Graced: w[3] == "true",
		Replicas: int(max(number(w[4]), 0)), Sentinels: int(max(number(w[5]), 0)), Addrs: w[6:],
	}
}

// covers reports whether the record already has all that is seen now.
func (r Record) covers(v view, sentinels int) bool {
	unknown := func(one replica) bool { return one.online && !slices.Contains(r.Addrs, one.addr) }
	return r.Replicas >= v.connected && r.Sentinels >= sentinels && !slices.ContainsFunc(v.replicas, unknown)
}

// with returns the record with what is seen now added.
func (r Record) with(v view, sentinels int) Record {
	r.Replicas, r.Sentinels, r.Addrs = max(r.Replicas, v.connected), max(r.Sentinels, sentinels), slices.Clone(r.Addrs)
	for _, one := range v.replicas {
		if one.online && !slices.Contains(r.Addrs, one.addr) {
			r.Addrs = append(r.Addrs, one.addr)
		}
	}
	r.Addrs = r.Addrs[max(len(r.Addrs)-maxAddrs, 0):]
	return r
}

// An Edit replaces a server's Record, if the server and its Record are still
// those that the client saw.
type Edit struct {
	Key      string
	From, To string
	Grace    GraceChange
}

// A GraceChange is what an Edit does to the grace.
type GraceChange string

// The changes, as lua/record.lua reads them.
const (
	KeepGrace  GraceChange = "keep"
	StartGrace GraceChange = "start"
	EndGrace   GraceChange = "end"
)
