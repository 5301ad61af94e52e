package mockproxy

import (
	"bufio"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// A Reply is one value, as it is written in RESP2.
type Reply string

// Error returns an error reply.
func Error(text string) Reply { return Reply("-" + text + "\r\n") }

// Bulk returns a string reply.
func Bulk(text string) Reply { return Reply(fmt.Sprintf("$%d\r\n%s\r\n", len(text), text)) }

func array(texts []string) Reply {
	var b strings.Builder
	fmt.Fprintf(&b, "*%d\r\n", len(texts))
	for _, text := range texts {
		b.WriteString(string(Bulk(text)))
	}
	return Reply(b.String())
}

// read returns the next value, and the bulk strings in it.
func read(in *bufio.Reader) (_ Reply, texts []string, _ error) {
	var raw strings.Builder
	for due := 1; due > 0; due-- {
		line, err := in.ReadString('\n')
		if err != nil {
			return "", nil, err
		}
		raw.WriteString(line)
		n, _ := strconv.Atoi(strings.TrimSpace(line[1:])) // Only the two cases below use it.
		switch {
		case line[0] == '*' && n > 0:
			due += n
		case line[0] == '$' && n >= 0:
			text := make([]byte, n+len("\r\n"))
			if _, err := io.ReadFull(in, text); err != nil {
				return "", nil, err
			}
			raw.Write(text)
			texts = append(texts, string(text[:n]))
		}
	}
	return Reply(raw.String()), texts, nil
}
