package main

import (
	"cmp"
	"fmt"
)

// judges say what a survey means for locks. They do no I/O.
var judges = []func(server) []finding{judgeCommands, judgeFailover, judgeEviction, judgePersistence}

func judgeCommands(s server) (findings []finding) {
	if err := s.refuses.scripts; err != nil {
		return []finding{{fault, "commands", fmt.Sprintf("EVAL is refused, and every lock needs it. (%v)", err)}}
	}
	for _, c := range []struct {
		err          error
		name, effect string
	}{
		{s.refuses.info, "INFO in a script", "Locks cannot see replicas, or that the primary has changed."},
		{s.refuses.wait, "WAIT", "Locks cannot wait for a replica."},
		{s.refuses.time, "TIME in a script", "Locks do without it."},
		{s.refuses.pubSub, "SUBSCRIBE or PUBLISH", "Waiters poll, so hand-offs are slower."},
		{s.refuses.hello, "PUBSUB NUMSUB or PSUBSCRIBE on " + helloChannel, "Locks cannot hear the sentinels."},
		{s.refuses.scan, "SCAN", "Locks work, but cannot be listed: status needs a NAME."},
	} {
		if c.err != nil {
			findings = append(findings, finding{note, "commands", fmt.Sprintf("%s is refused. %s (%v)", c.name, c.effect, c.err)})
		}
	}
	if findings == nil {
		return []finding{{good, "commands", "Scripts, INFO, TIME, WAIT, SCAN and Pub/Sub are all allowed."}}
	}
	return findings
}

func judgeFailover(s server) []finding {
	const graceText = "A new primary grants nothing for 5 s, and a holder trusts a grant that the replicas lack for only 3 s. " +
		"So whoever loses a lock is told before anyone else gets it."
	grade, text := risk, ""
	noWait := s.refuses.wait != nil
	switch replicas, known := s.replicas(); {
	case s.refuses.scripts != nil:
		return nil
	case known && replicas == 0:
		grade, text = note, "No replica is connected, so nothing can take over. While this server is down, nobody gets a lock."
	case s.redisson && noWait:
		text = "Not protected. Locks that are shared with Redisson need WAIT, and without it a failover can give two holders."
	case s.refuses.info != nil && noWait:
		text = "Not protected. With neither INFO nor WAIT, a failover can give two holders. Allow INFO in scripts, or use fencing tokens."
	case s.redisson:
		text = "Partly protected. Java knows of no pause after a failover, so grants wait briefly for a replica. " +
			"A failover to a replica that is stalled or away can give two holders."
	case s.refuses.info != nil:
		text = "Partly protected. Without INFO, grants wait briefly for a replica. " +
			"A failover to a replica that is stalled or away can give two holders. Allow INFO in scripts."
	case s.refuses.hello != nil:
		text = "Partly protected. The sentinels cannot be heard, so a primary that they have replaced may go on granting. " +
			"Allow PUBSUB NUMSUB, and PSUBSCRIBE on " + helloChannel + "."
	case noWait:
		text = "Held locks are protected. " + graceText + " But without WAIT a failover can lose a --min-hold, a hand-over or a latch."
	case !s.routed && !s.watched:
		grade, text = good, "Protected, as long as this address leads to the new primary after a failover. "+graceText
	default:
		grade, text = good, "Protected. "+graceText
	}
	return []finding{{grade, "failover", text}}
}

func judgeEviction(s server) []finding {
	const remedy = " Set maxmemory-policy to noeviction, or give locks another server."
	grade, text := risk, ""
	switch policy := cmp.Or(s.info["maxmemory_policy"], s.config["maxmemory-policy"]); {
	case policy == "":
		text = "The server does not show its policy. Make sure that it is noeviction, since any other can remove a held lock."
	case policy == "noeviction":
		grade, text = good, "The policy is noeviction, so a full server refuses new locks and keeps those that are held."
	case cmp.Or(s.info["maxmemory"], s.config["maxmemory"]) == "0":
		text = fmt.Sprintf("The policy is %s. No memory limit is shown, but under one it can remove a held lock.", policy) + remedy
	default:
		text = fmt.Sprintf("The policy is %s, so a full server can remove a held lock and let a second holder in.", policy) + remedy
	}
	return []finding{{grade, "eviction", text}}
}

func judgePersistence(s server) []finding {
	const effect = " Their holders are told, but a new process may get in first. Use appendonly yes with appendfsync always, or fencing tokens."
	grade, text := risk, ""
	logged := s.info["aof_enabled"] == "1" || s.config["appendonly"] == "yes"
	switch snapshots, shown := s.config["save"]; {
	case logged && s.config["appendfsync"] == "always":
		grade, text = good, "Every write goes to disk before it is answered, so locks outlast a restart."
	case logged && s.config["appendfsync"] == "":
		text = "There is an append-only file, but appendfsync is not shown. Unless it is always, a crash can lose the newest locks." + effect
	case logged:
		text = fmt.Sprintf("With appendfsync %s, a crash can lose the newest locks.", s.config["appendfsync"]) + effect
	case snapshots != "":
		text = "There are only snapshots, so a crash loses the locks taken since the last one." + effect
	case shown:
		text = "Nothing is saved, so a restart loses all locks." + effect
	case s.info["aof_enabled"] == "0":
		text = "There is no append-only file, so a crash loses some or all locks." + effect
	default:
		text = "The server does not show whether it saves its data. If it does not, a restart loses all locks." + effect
	}
	return []finding{{grade, "persistence", text}}
}
