package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/leasehold/leasehold"
)

// say prints one line on standard error.
func say(message string) {
	fmt.Fprintln(os.Stderr, "leasehold:", oneLine(message))
}

// oneLine makes a message safe to print, whatever a server or a name put in it.
func oneLine(message string) string {
	return escape(strings.TrimPrefix(message, "leasehold: "), func(r rune) string {
		return strings.Trim(strconv.QuoteRune(r), "'")
	})
}

func output(text string) error {
	if _, err := os.Stdout.WriteString(text); err != nil {
		return exitf(exitOutput, "%v", err)
	}
	return nil
}

// escape replaces each rune that a terminal might act on, or not show.
func escape(text string, replace func(rune) string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(replace(r))
		}
	}
	return b.String()
}

// shown is text as it is if that is plain to read, and otherwise quoted.
func shown(text string) string {
	if quoted := strconv.Quote(text); quoted != `"`+strings.TrimSpace(text)+`"` {
		return quoted
	}
	return text
}

var passwords = regexp.MustCompile(`(?is)[^\s"]*:.*@|password=.*`)

// withoutPasswords is for messages that quote an argument, which may be a misplaced URL.
func withoutPasswords(message string) string { return passwords.ReplaceAllString(message, "***") }

func rounded(d time.Duration) string {
	if d < time.Minute {
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}

func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// wrapped sets text in a column to the right of head.
func wrapped(head, text string) (lines string) {
	const width = 100
	line := head
	for word := range strings.FieldsSeq(text) {
		if len(line) > len(head) && len(line)+len(word) > width {
			lines, line = lines+strings.TrimRight(line, " ")+"\n", strings.Repeat(" ", len(head))
		}
		line += word + " "
	}
	return lines + strings.TrimRight(line, " ") + "\n"
}

// whose describes a holder in a sentence.
func whose(o leasehold.OwnerInfo) string {
	if o.PID == 0 {
		return "owner " + shown(o.Owner)
	}
	details := "held for " + rounded(o.Age)
	if o.Kept {
		details = "finished, kept for " + rounded(o.Remaining) + " more"
	}
	if o.Label != "" {
		details = strconv.Quote(o.Label) + ", " + details
	}
	return fmt.Sprintf("pid %d on %s (%s, owner %s)", o.PID, shown(o.Host), details, shown(o.Owner))
}

func isTerminal(f *os.File) bool {
	info, err := f.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// warnings is given the library's warnings of missing protections. The errors
// that it logs are also returned, and reported then.
type warnings func(message string)

func (warnings) Enabled(_ context.Context, level slog.Level) bool { return level == slog.LevelWarn }
func (w warnings) WithAttrs([]slog.Attr) slog.Handler             { return w }
func (w warnings) WithGroup(string) slog.Handler                  { return w }

func (w warnings) Handle(_ context.Context, r slog.Record) error {
	// The command reports a lost lock itself, with what became of the job.
	if !strings.Contains(r.Message, "a lease ran out") {
		w(r.Message)
	}
	return nil
}
