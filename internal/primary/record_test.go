package primary

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// Clients of different versions share the record, so its text must not change.
func TestRecordText(t *testing.T) {
	for text, record := range map[string]Record{
		"a run  false 0 0": {ID: "a", RunID: "run", Addrs: []string{}},
		"a run old true 2 3 10.0.0.1:7001 [::1]:7002": {
			ID: "a", RunID: "run", Former: "old", Graced: true, Replicas: 2, Sentinels: 3,
			Addrs: []string{Address("10.0.0.1", "7001"), Address("::1", "7002")},
		},
	} {
		require.Equal(t, text, record.String())
		require.Equal(t, record, parseRecord(text))
	}
}

func TestTextThatIsNoRecord(t *testing.T) {
	require.Zero(t, parseRecord(""))
	require.Zero(t, parseRecord("a run old true 2"))
	require.Equal(t, "a run  false 0 0", parseRecord("a run  maybe -2 many").String())
}

func TestTheRecordKeepsTheMostThatWasSeen(t *testing.T) {
	c, f := newClient(t), newFake("a", follows, syncing)
	f.sentinels = 3
	c.visit(f)
	require.Equal(t, "a run-a  false 2 3 10.0.0.1:7001", f.record)
	f.replicas, f.sentinels = nil, 1
	c.another().visit(f)
	require.Equal(t, "a run-a  false 2 3 10.0.0.1:7001", f.record)
}

func TestTheRecordStaysSmall(t *testing.T) {
	c, f := newClient(t), newFake("a", follows)
	for ; f.port < 7100; f.port++ {
		c.visit(f)
	}
	addrs := parseRecord(f.record).Addrs
	require.Len(t, addrs, maxAddrs)
	require.Equal(t, "10.0.0.1:7100", addrs[maxAddrs-1])
}

func TestReportsThatAreOfNoUse(t *testing.T) {
	for _, row := range []struct {
		name   string
		report Report
		want   string
	}{
		{"INFO is denied", Report{Denied: "NOPERM"}, "NOPERM"},
		{"there is no such section", Report{Denied: "section (replication) is not supported"}, ErrAlone.Error()},
		{"there is no replication id", Report{Info: "role:master\r\nconnected_slaves:0\r\n"}, ErrAlone.Error()},
		{"a replica has no offset", Report{Info: newFake("a", "state=online,lag=0").info()}, ErrUnreadable.Error()},
		{"the record's key is denied", Report{Info: newFake("a").info(), Details: "\nrun_id:a\r\n"}, "record is denied"},
	} {
		t.Run(row.name, func(t *testing.T) {
			_, _, err := NewTracker().Observe(Exchange{Site: &Site{}, Sent: 1, Now: 2}, &row.report)
			require.ErrorContains(t, err, row.want)
		})
	}
}

func TestAnOddReplicaDoesNotTurnOffTheRules(t *testing.T) {
	for line, following := range map[string]int{
		"state=online,offset=100,lag=-1":    1, // Redis says so at the turn of a second.
		"state=online,offset=100,lag=-3600": 0,
		"state=online,offset=100":           0,
		"state=online,lag=0":                0,
	} {
		t.Run(line, func(t *testing.T) {
			c, f := newClient(t), newFake("a", follows)
			c.visit(f)
			f.replicas = []string{line}
			standing := c.ask(f)
			require.NotNil(t, standing.Server)
			require.Equal(t, following, standing.Following)

			next := f.promote("b")
			next.replicas = f.replicas
			require.ErrorIs(t, obstacle(c.ask(next)), ErrGrace)
		})
	}
	require.NotNil(t, newClient(t).ask(newFake("a", "state=online,offset=100,lag=-1")).Server, "at a first meeting")
}
