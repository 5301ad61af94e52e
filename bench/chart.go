package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

const (
	chartWidth = 800
	barsLeft   = 250
	barsWidth  = 470
	lineHeight = 20
)

// chart draws the first metric of the headline tables, or of all the tables if
// the run had no headline, as bars from zero. Each table has its own scale.
func chart(tables []table, machine string) string {
	if headlines := slices.DeleteFunc(slices.Clone(tables), func(t table) bool { return !t.headline }); len(headlines) > 0 {
		tables = headlines
	}
	var b strings.Builder
	y := 0
	text := func(x int, attributes, s string) {
		fmt.Fprintf(&b, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(s))
	}
	for _, t := range tables {
		m := t.metrics[0]
		rows := slices.DeleteFunc(slices.Clone(t.rows), func(r row) bool { return r.err != nil })
		longest := 0.0
		for _, r := range rows {
			longest = max(longest, r.median(m))
		}
		if longest == 0 {
			continue
		}
		y += 2 * lineHeight
		title, _, _ := strings.Cut(t.about, ". ")
		text(16, `font-weight="bold"`, strings.TrimSuffix(title, ".")+" ("+m.name+")")
		for _, r := range rows {
			y += lineHeight
			width, fill := int(max(0, r.median(m))/longest*barsWidth), "#a8b1bb"
			if strings.HasPrefix(r.name, "leasehold") {
				fill = "#0969da"
			}
			text(barsLeft-8, `text-anchor="end"`, r.name)
			fmt.Fprintf(&b, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"14\" fill=\"%s\"/>\n", barsLeft, y-12, width, fill)
			text(barsLeft+width+6, "", number(r.median(m)))
		}
	}
	y += 2 * lineHeight
	text(16, `fill="#59636e"`, machine)
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%%" height="100%%" fill="#fff"/>
%[3]s</svg>
`, chartWidth, y+lineHeight, b.String())
}
