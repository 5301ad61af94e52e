//go:build unix

package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// checkScript finds what keeps a script from starting. The system would call
// the script itself missing. Worse, it would start env or a shell, whose failure
// looks like that of a job which has run.
func checkScript(path string) *exit {
	line, ok := strings.CutPrefix(firstLine(path), "#!")
	words := strings.Fields(line)
	if !ok || len(words) == 0 {
		return nil
	}
	interpreter, name := words[0], filepath.Base(words[0])
	byEnv := name == "env" && len(words) == 2 && !strings.HasPrefix(words[1], "-") && !strings.Contains(words[1], "=")
	// Some interpreters, such as Perl, take a carriage return after an option. No shell does.
	if strings.HasSuffix(line, "\r") && (len(words) == 1 || byEnv || strings.HasSuffix(name, "sh")) {
		return exitf(exitCannotRun, "cannot run %q: it has CRLF line ends; convert them to LF", path)
	}
	if byEnv {
		interpreter = words[1]
	} else if !filepath.IsAbs(interpreter) {
		return nil // the system does not look for it on PATH
	}
	if _, err := exec.LookPath(interpreter); err != nil && !errors.Is(err, exec.ErrDot) {
		return exitf(exitCannotRun, "cannot run %q: its interpreter %q: %v", path, interpreter, rootCause(err))
	}
	return nil
}

// isText tells a script with no #! line from a program for another system, as shells do.
func isText(path string) bool { return !strings.Contains(firstLine(path), "\x00") }

// firstLine returns as much of a file's first line as the system reads, or
// nothing for a file that may only be executed.
func firstLine(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return "" // opening a pipe would block
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	head, _ := io.ReadAll(io.LimitReader(f, 256))
	line, _, _ := strings.Cut(string(head), "\n")
	return line
}
