package mockproxy

import (
	"hash/crc32"
	"strings"
)

// ShardOf returns which of n shards has key. It honours hash tags.
func ShardOf(key string, n int) int {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		key = tag
	}
	return int(crc32.ChecksumIEEE([]byte(key)) % uint32(n))
}

// ByFirstKey spreads keys over independent servers as Envoy does. A script goes to
// the shard of its first key, whatever its other keys are. There is no WAIT, no SCAN
// and no Pub/Sub.
func ByFirstKey(addrs ...string) Handler {
	return func(c *Conn, args []string) Reply {
		key := ""
		switch {
		case IsScript(args) && args[2] != "0":
			key = args[3]
		case args[0] == "del":
			key = args[1]
		case args[0] != "ping":
			return Error("ERR unsupported command '" + args[0] + "'")
		}
		return c.Do(addrs[ShardOf(key, len(addrs))], args...)
	}
}
