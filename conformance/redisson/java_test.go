package redisson

import (
	"bufio"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var (
	//go:embed testdata/Peer.java
	peerSource []byte
	//go:embed testdata/pom.xml
	pom []byte
)

// needJava skips the test without a JDK and Maven, or fails it when CI is "true".
func needJava(t *testing.T) {
	t.Helper()
	for _, tool := range []string{"java", "javac", "mvn"} {
		if _, err := exec.LookPath(tool); err != nil {
			stop := t.Skipf
			if os.Getenv("CI") == "true" {
				stop = t.Fatalf
			}
			stop("these tests need a JDK and Maven: no %s on PATH", tool)
		}
	}
}

// build returns the class path of Peer with that version of Redisson.
func build(version string) (string, error) {
	jars, err := cached(version, "pom.xml", pom, "mvn", "-B", "-q", "dependency:copy-dependencies", "-Dredisson.version="+version)
	if err != nil {
		return "", err
	}
	jars = filepath.Join(jars, "target", "dependency", "*")
	classes, err := cached(version, "Peer.java", peerSource, "javac", "-proc:none", "-cp", jars, "Peer.java")
	return classes + string(os.PathListSeparator) + jars, err
}

// cached returns a directory in which command has run on that one file.
func cached(version, name string, content []byte, command ...string) (string, error) {
	root, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	root = filepath.Join(root, "leasehold-conformance")
	dir := filepath.Join(root, fmt.Sprintf("%s-%.8x", version, sha256.Sum256(content)))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(root, 0o700); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(root, "work-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	if err := os.WriteFile(filepath.Join(work, name), content, 0o600); err != nil {
		return "", err
	}
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = work
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%s for Redisson %s: %w\n%s", command[0], version, err, output)
	}
	// Another run may have got there first.
	if err := os.Rename(work, dir); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return dir, nil
}

// A jvm is a running Peer.
type jvm struct {
	cmd    *exec.Cmd
	in     io.Writer
	stderr strings.Builder // to be read once ended is closed
	ended  chan struct{}

	pending sync.Map // request id to chan string
}

var serial atomic.Int64

func unique() string { return strconv.FormatInt(serial.Add(1), 10) }

// startJVM returns once Redisson is connected and has loaded its lock classes.
func startJVM(classPath string, addrs []string) (*jvm, error) {
	args := []string{"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m", "-cp", classPath, "Peer", millis(lease)}
	for _, addr := range addrs {
		args = append(args, "redis://"+addr)
	}
	j := &jvm{cmd: exec.Command("java", args...), ended: make(chan struct{})}
	j.cmd.Stderr = &j.stderr
	in, errIn := j.cmd.StdinPipe()
	out, errOut := j.cmd.StdoutPipe()
	if err := errors.Join(errIn, errOut); err != nil {
		return nil, err
	}
	if err := j.cmd.Start(); err != nil {
		return nil, err
	}
	j.in = in
	go func() {
		defer close(j.ended)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			id, result, _ := strings.Cut(lines.Text(), "\t")
			if reply, ok := j.pending.LoadAndDelete(id); ok {
				reply.(chan string) <- result
			}
		}
		_ = j.cmd.Wait() // it ends by being killed; otherwise stderr says why
	}()
	name := "warm-up " + unique()
	for _, verb := range []string{"tryLock", "unlock"} {
		if _, err := j.send("main", verb, "0", "-1", string(mutex), name)(3 * patience); err != nil {
			j.kill()
			return nil, err
		}
	}
	return j, nil
}

// send makes a request, and returns a function that waits for its result.
func (j *jvm) send(fields ...string) func(limit time.Duration) (string, error) {
	id, reply := unique(), make(chan string, 1)
	j.pending.Store(id, reply)
	_, _ = io.WriteString(j.in, id+"\t"+strings.Join(fields, "\t")+"\n") // fails only if the JVM has ended
	return func(limit time.Duration) (string, error) {
		select {
		case result := <-reply:
			if exception, failed := strings.CutPrefix(result, "!"); failed {
				return "", errors.New(exception)
			}
			return result, nil
		case <-j.ended:
			return "", fmt.Errorf("the JVM has ended:\n%s", &j.stderr)
		case <-time.After(limit):
			return "", fmt.Errorf("no answer from Java to %q in %v", fields, limit)
		}
	}
}

func (j *jvm) kill() {
	_ = j.cmd.Process.Kill() // it may have ended already
	<-j.ended
}

func millis(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

// A javaOwner is one Java thread's view of one lock.
type javaOwner struct {
	t      *testing.T
	jvm    *jvm
	thread string
	kind   kind
	names  []string
}

func (j *jvm) owner(t *testing.T, k kind, names ...string) *javaOwner {
	return &javaOwner{t, j, unique(), k, names}
}

// as is the same thread on the other half of a read-write lock.
func (o javaOwner) as(k kind) *javaOwner {
	o.kind = k
	return &o
}

func (o *javaOwner) send(verb, a, b string) func(time.Duration) (string, error) {
	return o.jvm.send(append([]string{o.thread, verb, a, b, string(o.kind)}, o.names...)...)
}

// begin is send for a request that must succeed.
func (o *javaOwner) begin(verb, a, b string) func() string {
	wait := o.send(verb, a, b)
	return func() string {
		o.t.Helper()
		result, err := wait(patience)
		require.NoError(o.t, err)
		return result
	}
}

func (o *javaOwner) ask(verb string) string {
	o.t.Helper()
	return o.begin(verb, "", "")()
}

func (o *javaOwner) start(wait, lease time.Duration) func() bool {
	ms := millis(lease)
	if lease == renewed {
		ms = "-1"
	}
	if wait == 0 && o.kind == multi {
		wait = -time.Millisecond // in 3.16.8 a wait of 0 runs out after the first name
	}
	result := o.begin("tryLock", millis(wait), ms)
	return func() bool {
		o.t.Helper()
		return result() == "true"
	}
}

func (o *javaOwner) unlock()           { o.t.Helper(); o.ask("unlock") }
func (o *javaOwner) isLocked() bool    { o.t.Helper(); return o.ask("isLocked") == "true" }
func (o *javaOwner) forceUnlock() bool { o.t.Helper(); return o.ask("forceUnlock") == "true" }

func (o *javaOwner) depth() int {
	o.t.Helper()
	n, err := strconv.Atoi(o.ask("holdCount"))
	require.NoError(o.t, err)
	return n
}

// awaitParked returns once only a message, or the lock's TTL, can wake the thread.
func (o *javaOwner) awaitParked() {
	o.t.Helper()
	await(o.t, "Java's waiter to sleep", func() bool { return o.ask("parked") == "true" })
}
