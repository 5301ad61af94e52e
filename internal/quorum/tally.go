package quorum

import (
	"errors"
	"slices"

	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// ErrSameServer is the vote of a server that the quorum has already counted.
var ErrSameServer = fault.Invalid("the quorum lists the same server twice; give it independent servers")

// A standing says how far the votes so far settle an Op.
type standing uint8

const (
	open    standing = iota // More votes are needed.
	settled                 // No further vote can change the reply.
	leaning                 // The reply will do, though the missing votes could change it.
	split                   // Servers name owners, and no majority names the same one.
	unheld                  // It is split, and the servers that have not answered cannot make a holder.
)

// A result is what tally makes of the votes.
type result struct {
	standing standing
	reply    store.Reply
	// holders are the owners that the yes votes name.
	holders []string
	// twice is set if one server has voted under two entries.
	twice bool
}

// tally counts the votes of a quorum. A server that has not voted yet has nil.
func tally(rule wire.Vote, votes []*store.Reply) result {
	c := count(votes)
	res := c.decide(rule, len(votes))
	res.twice = c.twice
	return res
}

// counts are the votes, sorted.
type counts struct {
	yes, no []*store.Reply
	failed  int
	failure error // The one to report.
	twice   bool
}

func count(votes []*store.Reply) (c counts) {
	for _, vote := range votes {
		if vote == nil {
			continue
		}
		same := func(other *store.Reply) bool { return vote.Server != "" && other.Server == vote.Server }
		err := vote.Err
		if err == nil && (vote.Unexplained || slices.ContainsFunc(c.yes, same) || slices.ContainsFunc(c.no, same)) {
			err = ErrSameServer
		}
		switch {
		case err != nil:
			c.twice = c.twice || errors.Is(err, ErrSameServer)
			if c.failed++; c.failure == nil || weight(err) > weight(c.failure) {
				c.failure = err
			}
		case vote.Code == wire.OK:
			c.yes = append(c.yes, vote)
		default:
			c.no = append(c.no, vote)
		}
	}
	return c
}

// weight ranks failures: one that waiting cannot mend comes first, and then one that
// says when to ask again.
func weight(err error) int {
	switch {
	case !fault.Passing(err):
		return 2
	case fault.Deferred(err) != nil:
		return 1
	}
	return 0
}

func (c counts) decide(rule wire.Vote, servers int) result {
	majority := servers/2 + 1
	spare, answers := servers-majority, len(c.yes)+len(c.no)
	missing := servers - answers - c.failed
	seen, witnesses := commonest(c.yes)
	rival, rivalVotes := commonest(c.no)

	switch {
	case rule == wire.SameHolder && witnesses >= majority:
		return result{standing: settled, reply: *seen, holders: []string{seen.Holder}}
	case rule != wire.SameHolder && len(c.yes) >= majority:
		return result{standing: settled, reply: grant(c.yes)}
	case len(c.no) > spare && (rule != wire.ForOneHolder || rivalVotes >= majority):
		return result{standing: settled, reply: refusal(c.no, rival)}
	case c.failed > spare, rule == wire.Decisive && missing == 0:
		return result{standing: settled, reply: store.Failed(c.failure)}
	case rule == wire.Decisive, answers < majority:
		return result{standing: open}
	}

	// A majority has answered, and they disagree.
	switch reply := refusalOrYes(c, rule, seen, rival); {
	case rule == wire.SameHolder:
		return result{standing: split, reply: reply, holders: holders(c.yes)}
	case reply.Code != wire.Busy:
		return result{standing: leaning, reply: reply}
	case rivalVotes+servers-answers < majority:
		return result{standing: unheld, reply: reply}
	default:
		return result{standing: split, reply: reply}
	}
}

// refusalOrYes picks the reply where servers disagree. A take needs a majority,
// while for any other verb one server's yes shows that there was something.
func refusalOrYes(c counts, rule wire.Vote, seen, rival *store.Reply) store.Reply {
	if rule == wire.ForOneHolder {
		return refusal(c.no, rival)
	}
	return *seen
}

// grant joins a majority's yes votes into one that promises no more than any of them.
func grant(yes []*store.Reply) store.Reply {
	reply := *yes[0]
	for _, vote := range yes {
		reply.Sent, reply.Left = min(reply.Sent, vote.Sent), min(reply.Left, vote.Left)
		reply.Found = max(reply.Found, vote.Found)
	}
	return reply
}

// refusal picks the no vote with the latest expiry, and has it name the likeliest holder.
func refusal(no []*store.Reply, rival *store.Reply) store.Reply {
	reply := *no[0]
	for _, vote := range no {
		if vote.Code > reply.Code || vote.Code == reply.Code && vote.Due > reply.Due {
			reply = *vote
		}
	}
	reply.Holder = rival.Holder
	return reply
}

// commonest returns a vote whose holder most servers name, and their number.
func commonest(votes []*store.Reply) (best *store.Reply, most int) {
	for _, vote := range votes {
		n := 0
		for _, other := range votes {
			if vote.Holder != "" && other.Holder == vote.Holder {
				n++
			}
		}
		if n >= most {
			best, most = vote, n
		}
	}
	return best, most
}

func holders(votes []*store.Reply) (all []string) {
	for _, vote := range votes {
		if !slices.Contains(all, vote.Holder) {
			all = append(all, vote.Holder)
		}
	}
	return all
}
