package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/leasehold/leasehold"
)

func (s *session) status(ctx context.Context) error {
	infos, err := s.find(ctx)
	switch {
	case err != nil:
		return err
	case s.json:
		return printJSON(infos)
	case len(infos) == 0:
		return output(s.noneHeld())
	case infos[0].Kind == "":
		return output(s.noneHeld())
	}
	return output(table(infos))
}

// noneHeld says that nothing was found, and claims no more than was looked at.
func (s *session) noneHeld() string {
	text := "no locks are held"
	switch {
	case s.name != "":
		text = fmt.Sprintf("%q is not held", s.name)
	case s.startsWith != "":
		text = fmt.Sprintf("no lock whose name starts with %q is held", s.startsWith)
	}
	if s.given["prefix"] {
		text += fmt.Sprintf(" under the key prefix %q", s.prefix)
		if s.name == "" && s.startsWith == "" && s.prefix != "" {
			text += fmt.Sprintf("; for names that start with %q, use --starts-with in place of --prefix", s.prefix)
		}
	}
	return text + "\n"
}

// find returns the named lock, or all that match, by name and once each.
func (s *session) find(ctx context.Context) ([]leasehold.LockInfo, error) {
	if s.name != "" {
		info, err := s.locks.Inspect(ctx, s.name)
		return []leasehold.LockInfo{info}, err
	}
	var infos []leasehold.LockInfo
	for info, err := range s.locks.List(ctx, s.startsWith) {
		if err != nil {
			return nil, err
		}
		infos = append(infos, info)
	}
	if s.isOneShard(ctx) {
		return nil, errClusterNode
	}
	slices.SortFunc(infos, func(a, b leasehold.LockInfo) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(infos, func(a, b leasehold.LockInfo) bool { return a.Name == b.Name }), nil
}

func table(infos []leasehold.LockInfo) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(shown(cell), "-")
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	row("NAME", "KIND", "STATE", "HOST", "PID", "LABEL", "DEPTH", "AGE", "LEASE", "OWNER")
	for _, info := range infos {
		for i, o := range slices.Concat(info.Holders, info.Waiters) {
			state, depth, lease, pid, age := "held", strconv.Itoa(o.Depth), rounded(o.Remaining), "", ""
			switch {
			case i >= len(info.Holders):
				state, depth, lease = "waiting", "", ""
			case o.Kept:
				state = "kept"
			case o.Remaining < 0:
				lease = "forever"
			}
			if o.PID != 0 {
				pid, age = strconv.Itoa(o.PID), rounded(o.Age)
			}
			row(info.Name, share(info, o), state, o.Host, pid, o.Label, depth, age, lease, o.Owner)
		}
	}
	_ = w.Flush() // a Builder never fails
	return b.String()
}

// share is the kind of lock, with how much of it an owner has or wants.
func share(info leasehold.LockInfo, o leasehold.OwnerInfo) string {
	switch {
	case info.Kind == leasehold.KindSemaphore:
		return fmt.Sprintf("semaphore:%d/%d", o.Permits, info.Size)
	case o.Reader:
		return "rwmutex:read"
	case info.Kind == leasehold.KindRWMutex:
		return "rwmutex:write"
	}
	return string(info.Kind)
}

type lockJSON struct {
	Name string `json:"name"`
	// NameBytes is set if JSON cannot carry the name, which is not UTF-8.
	NameBytes []byte         `json:"name_base64,omitempty"`
	Key       string         `json:"key"`
	Kind      leasehold.Kind `json:"kind"`
	Size      int            `json:"size,omitempty"`
	Holders   []ownerJSON    `json:"holders"`
	Waiters   []ownerJSON    `json:"waiters"`
}

type ownerJSON struct {
	Owner     string `json:"owner"`
	Host      string `json:"host"`
	PID       int    `json:"pid"`
	Label     string `json:"label"`
	Reader    bool   `json:"reader,omitempty"`
	Permits   int    `json:"permits,omitempty"`
	Kept      bool   `json:"kept,omitempty"`
	Depth     int    `json:"depth"`
	Age       int64  `json:"age_ms"`
	Remaining int64  `json:"remaining_ms"`
}

func ownersJSON(owners []leasehold.OwnerInfo) []ownerJSON {
	all := make([]ownerJSON, len(owners))
	for i, o := range owners {
		all[i] = ownerJSON{o.Owner, o.Host, o.PID, o.Label, o.Reader, o.Permits, o.Kept, o.Depth, o.Age.Milliseconds(), o.Remaining.Milliseconds()}
	}
	return all
}

func printJSON(infos []leasehold.LockInfo) error {
	locks := make([]lockJSON, len(infos))
	for i, info := range infos {
		locks[i] = lockJSON{info.Name, nil, info.Key, info.Kind, info.Size, ownersJSON(info.Holders), ownersJSON(info.Waiters)}
		if !utf8.ValidString(info.Name) {
			locks[i].NameBytes = []byte(info.Name)
		}
	}
	text, err := json.MarshalIndent(locks, "", "  ")
	if err != nil {
		return exitf(exitOutput, "%v", err)
	}
	// encoding/json lets the controls from DEL upwards through.
	return output(escape(string(text), func(r rune) (escaped string) {
		if r == '\n' {
			return "\n"
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	}) + "\n")
}
