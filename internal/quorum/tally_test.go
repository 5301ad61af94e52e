package quorum

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// votesOf reads one word for each server: "?" has not voted, "down" has failed,
// "ok" and "gone" are codes, "x" and "y" are refusals that name that holder, and
// "saw-x" is a yes that names it. "@s" after a word names the server that answered.
func votesOf(text string) (votes []*store.Reply) {
	for word := range strings.FieldsSeq(text) {
		vote := &store.Reply{}
		word, vote.Server, _ = strings.Cut(word, "@")
		switch holder, saw := strings.CutPrefix(word, "saw-"); {
		case word == "?":
			vote = nil
		case word == "down":
			vote.Err = store.ErrSilent
		case word == "ok":
			vote.Code = wire.OK
		case word == "gone":
			vote.Code = wire.Gone
		case saw:
			vote.Code, vote.Holder = wire.OK, holder
		default:
			vote.Code, vote.Holder = wire.Busy, word
		}
		votes = append(votes, vote)
	}
	return votes
}

func TestTally(t *testing.T) {
	for _, c := range []struct {
		verb     *wire.Verb
		votes    string
		standing standing
		code     wire.Code
		holder   string
		err      error
	}{
		{wire.Take, "ok ? ?", open, 0, "", nil},
		{wire.Take, "ok down ?", open, 0, "", nil},
		{wire.Take, "ok ok ?", settled, wire.OK, "", nil},
		{wire.Take, "ok ok x", settled, wire.OK, "", nil},
		{wire.Take, "x x ?", settled, wire.Busy, "x", nil},
		{wire.Take, "y x x", settled, wire.Busy, "x", nil},
		{wire.Take, "ok x ?", split, wire.Busy, "x", nil},
		{wire.Take, "ok x down", split, wire.Busy, "x", nil},
		{wire.Take, "ok x y", unheld, wire.Busy, "y", nil},
		{wire.Take, "ok ok x y ?", unheld, wire.Busy, "y", nil},
		{wire.Take, "ok gone ?", leaning, wire.Gone, "", nil},
		{wire.Take, "down down ?", settled, 0, "", fault.ErrUnavailable},
		{wire.Take, "ok@s ok@s ?", open, 0, "", nil},
		{wire.Take, "ok@s ok@s down", settled, 0, "", ErrSameServer},

		{wire.Renew, "ok gone ?", open, 0, "", nil},
		{wire.Renew, "ok gone ok", settled, wire.OK, "", nil},
		{wire.Renew, "gone gone ?", settled, wire.Gone, "", nil},
		{wire.Renew, "ok gone down", settled, 0, "", fault.ErrUnavailable},

		{wire.Release, "ok gone ?", leaning, wire.OK, "", nil},
		{wire.Release, "gone gone ?", settled, wire.Gone, "", nil},

		{wire.Peek, "saw-x saw-x ?", settled, wire.OK, "x", nil},
		{wire.Peek, "saw-x saw-y gone", split, wire.OK, "y", nil},
		{wire.Peek, "saw-x gone ?", split, wire.OK, "x", nil},
		{wire.Peek, "saw-x gone gone", settled, wire.Gone, "", nil},
	} {
		t.Run(c.verb.Name+" "+c.votes, func(t *testing.T) {
			res := tally(c.verb.Vote, votesOf(c.votes))
			assert.Equal(t, c.standing, res.standing)
			assert.Equal(t, c.code, res.reply.Code)
			assert.Equal(t, c.holder, res.reply.Holder)
			assert.ErrorIs(t, res.reply.Err, c.err)
			assert.Equal(t, strings.Contains(c.votes, "@"), res.twice)
		})
	}
}

func TestAGrantPromisesNoMoreThanAnyOfItsVotes(t *testing.T) {
	votes := votesOf("ok ok ?")
	votes[0].Sent, votes[0].Left = 1, time.Minute
	votes[1].Sent, votes[1].Left = 2, time.Second
	reply := tally(wire.Resume.Vote, votes).reply
	assert.EqualValues(t, 1, reply.Sent)
	assert.Equal(t, time.Second, reply.Left)
}
