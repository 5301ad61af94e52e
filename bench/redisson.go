package main

import (
	"bufio"
	"cmp"
	"embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const redissonVersion = "4.8.0"

// The JVM's warm-ups, in plain turns. On two cores its rate climbs for about 20 s.
const (
	firstWarmUp  = 40
	laterWarmUp  = 6 // for each further kind of load
	clientWarmUp = 2 // for each new client, whose threads and pool start slowly
)

//go:embed redisson/pom.xml redisson/Crowd.java
var javaSources embed.FS

// redisson returns a row for this load run by Java threads on Redisson's RLock
// or its fair lock. It covers new names and a hot name, on default terms.
func (l load) redisson(fair bool) entrant {
	name := "Redisson RLock"
	if fair {
		name = "Redisson fair lock"
	}
	return l.entrant(name, func(t *turn, at target) (crowd, error) {
		if err := t.java.launch(t); err != nil {
			return nil, err
		}
		if err := t.java.warm(t, at, l, fair); err != nil {
			return nil, err
		}
		if err := t.java.start(at, l, fair); err != nil || l.hot {
			return t.java, err
		}
		return t.java, t.sleep(clientWarmUp * t.duration)
	})
}

// jvm is the one Java process of a run, kept so that its code stays compiled.
// redisson/Crowd.java describes what it is told and answers.
type jvm struct {
	dir     string
	cmd     *exec.Cmd
	in      io.WriteCloser
	out     *bufio.Reader
	failure error
	warmed  map[[2]bool]bool // by hot and fair
}

func (j *jvm) launch(t *turn) error {
	if j.cmd == nil && j.failure == nil {
		j.failure = j.build(t)
	}
	return j.failure
}

func (j *jvm) build(t *turn) (err error) {
	for _, tool := range []string{"java", "javac", "mvn"} {
		if _, err := exec.LookPath(tool); err != nil {
			return fmt.Errorf("%w: no %s on PATH", errSkipped, tool)
		}
	}
	if j.dir, err = os.MkdirTemp("", "leasehold-bench-"); err != nil {
		return err
	}
	if err := os.CopyFS(j.dir, javaSources); err != nil {
		return err
	}
	dir := filepath.Join(j.dir, "redisson")
	maven := exec.CommandContext(t.ctx, "mvn", "-B", "-q", "dependency:copy-dependencies", "-Dredisson.version="+redissonVersion)
	maven.Dir = dir
	if output, err := maven.CombinedOutput(); err != nil {
		return fmt.Errorf("fetch Redisson: %w\n%s", err, output)
	}

	cmd := exec.Command("java", "-cp", filepath.Join("target", "dependency", "*"), "Crowd.java")
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	if j.in, err = cmd.StdinPipe(); err != nil {
		return err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	j.cmd, j.out, j.warmed = cmd, bufio.NewReader(out), map[[2]bool]bool{}
	return nil
}

// warm runs the load with no latency, where it gets through the most cycles.
func (j *jvm) warm(t *turn, at target, l load, fair bool) error {
	kind := [2]bool{l.hot, fair}
	if j.warmed[kind] {
		return nil
	}
	span := laterWarmUp * t.duration
	if len(j.warmed) == 0 {
		span = firstWarmUp * t.duration
	}
	j.warmed[kind] = true
	if at.link != nil {
		at = at.direct()
	}
	l.clients, l.goroutines = 1, 64
	if err := j.start(at, l, fair); err != nil {
		return err
	}
	err := t.sleep(span)
	_, stopErr := j.stop()
	return cmp.Or(err, stopErr)
}

func (j *jvm) ask(request ...any) (answer int64, err error) {
	if _, err := fmt.Fprintln(j.in, request...); err != nil {
		return 0, fmt.Errorf("tell Java to %v: %w", request[0], err)
	}
	line, err := j.out.ReadString('\n')
	if err != nil {
		return 0, fmt.Errorf("tell Java to %v: %w", request[0], err)
	}
	if _, err := fmt.Sscanf(line, "ok %d", &answer); err != nil {
		return 0, fmt.Errorf("tell Java to %v: %s", request[0], strings.TrimSpace(line))
	}
	return answer, nil
}

func (j *jvm) start(at target, l load, fair bool) error {
	_, err := j.ask("start", at.addrs[0], at.kind == clustered, max(1, l.clients), l.goroutines, l.hot, l.works, fair)
	return err
}

func (j *jvm) mark() error {
	_, err := j.ask("mark")
	return err
}

func (j *jvm) tally() (tally, error) {
	cycles, err := j.ask("count")
	return tally{cycles: cycles}, err
}

func (j *jvm) stop() (time.Duration, error) {
	worst, err := j.ask("stop", stallLimit.Milliseconds())
	return time.Duration(worst), err
}

func (j *jvm) close() {
	if j.cmd != nil {
		_ = j.cmd.Process.Kill()
		_ = j.cmd.Wait()
	}
	_ = os.RemoveAll(j.dir)
}
