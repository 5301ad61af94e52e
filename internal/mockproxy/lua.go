package mockproxy

import (
	"bufio"
	_ "embed" // The bridge's Lua side is a file of its own.
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
)

//go:embed bridge.lua
var bridge string

// A lua runs scripts in an interpreter, and passes the commands that they call to a server.
type lua struct {
	server string

	mu  sync.Mutex // It is held for a whole command, which makes scripts atomic.
	in  io.Writer
	out *bufio.Reader
}

// NewLua returns a Proxy before the server at addr that runs scripts in a Lua 5.4
// interpreter. Dragonfly and Garnet have that version, where Redis has 5.1.
func NewLua(tb testing.TB, interpreter, addr string) *Proxy {
	tb.Helper()
	// The interpreter would take the dashes of a leading comment for an option.
	process := exec.Command(interpreter, "-e", "\n"+bridge)
	process.Stderr = os.Stderr
	in, inErr := process.StdinPipe()
	out, outErr := process.StdoutPipe()
	if err := errors.Join(inErr, outErr, process.Start()); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		_ = in.Close()
		_ = process.Wait()
	})
	return New(tb, (&lua{server: addr, in: in, out: bufio.NewReader(out)}).handle)
}

func (l *lua) handle(c *Conn, args []string) Reply {
	if args[0] != "subscribe" && args[0] != "wait" { // These two block.
		l.mu.Lock()
		defer l.mu.Unlock()
	}
	switch args[0] {
	case "eval":
		args[0] = redis.NewScript(args[1]).Hash()
	case "evalsha":
		args[0], args[1] = args[1], ""
	default:
		return c.Do(l.server, args...)
	}
	for input := array(args); ; {
		_, _ = io.WriteString(l.in, string(input)) // The reads then fail too.
		kind, _, _ := read(l.out)
		value, command, err := read(l.out)
		switch {
		case err != nil:
			return Error("ERR the interpreter has ended")
		case kind == "+return\r\n":
			return value
		}
		input = c.Do(l.server, command...)
	}
}
