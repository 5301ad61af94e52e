package leasehold

import (
	"embed"
	"regexp"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

//go:embed lua/*.lua
var luaFiles embed.FS

// luaOrder lists the files of lua/, each after those that it uses.
var luaOrder = []string{"primary", "first", "waiter", "second", "common", "shares", "owner", "queue", "manage", "redisson", "plainkey", "latch", "record", "dispatch"}

// script is the one script that runs every verb: the constants that it shares with
// Go, and then the files of lua/ without their comments and indentation.
var script = sync.OnceValue(func() sender.Script {
	padding := regexp.MustCompile(`(?m)^ *(--.*)?`)
	// Dragonfly reads the first line, and lets the script name keys that it has not declared.
	source := "--!df flags=allow-undeclared-keys\n" + wire.Constants()
	for _, name := range luaOrder {
		text, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source += padding.ReplaceAllString(string(text), "")
	}
	return sender.Script{Source: source, Digest: redis.NewScript(source).Hash()}
})
