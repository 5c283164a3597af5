// Package table finds the values in CSV as people and spreadsheets save it: under
// titles and a header or none, with any usual delimiter and decimal mark. Where a
// file can be read in two ways it fails, and names the flag that settles it.
package table

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Want asks for some of a table's columns.
type Want struct {
	// Name is the tensor's. Columns that are named after it are taken if need be.
	Name string
	// Columns holds names, numbers from 1, and ranges of either such as "p0..p63".
	Columns []string
	// Text means that the cells are not numbers.
	Text bool
	// Accepts says why a block of that size will not do.
	Accepts func(rows, columns int) error
}

type table struct {
	dialect   Dialect
	delimiter rune
	header    record // with no cells if there is none
	rows      []record
}

var totals = regexp.MustCompile(`^(?i:(grand |sub)?totals?|sum|average|mean):?$`)

// Read returns a block of cells for each want.
func Read(text string, d Dialect, wants []Want) ([]Block, error) {
	numeric := !slices.ContainsFunc(wants, func(w Want) bool { return w.Text })
	records, delimiter, err := parse(text, d, numeric)
	if err != nil {
		return nil, err
	}
	t := &table{dialect: d, delimiter: delimiter}
	if err := t.findRows(records, wants, numeric); err != nil {
		return nil, err
	}
	if len(t.rows) == 0 {
		return nil, errors.New("it has no rows of values")
	}
	if last := t.rows[len(t.rows)-1]; numeric && last.count(totals.MatchString) > 0 {
		return nil, fmt.Errorf("line %d looks like a row of totals; remove it, or change its label", last.line)
	}
	used, err := t.usedColumns()
	if err != nil {
		return nil, err
	}
	var blocks []Block
	for _, want := range wants {
		columns, err := t.choose(want, used, len(wants) == 1)
		if err != nil {
			return nil, err
		}
		blocks = append(blocks, Block{t, columns, want.Text})
	}
	return blocks, nil
}

// findRows parts the values from the titles and header above them.
func (t *table) findRows(records []record, wants []Want, numeric bool) error {
	flag := t.dialect.Header
	if flag == nil || *flag {
		// A header that holds what is asked for by name needs no guessing.
		byName := func(cell string) bool {
			return slices.ContainsFunc(wants, func(w Want) bool { return w.asksFor(cell, !numeric || len(wants) > 1) })
		}
		full, _ := commonest(records, record.filled)
		if i := slices.IndexFunc(records, func(r record) bool { return r.count(byName) > 0 && !isTitle(r, full) }); i >= 0 && (i == 0 || numeric || isTitle(records[i-1], full)) {
			t.header, t.rows = records[i], records[i+1:]
			return nil
		}
	}
	if numeric {
		records = skipTitles(records)
	}
	switch {
	case len(records) == 0:
	case flag != nil && !*flag:
		t.rows = records
	case flag != nil:
		t.header, t.rows = records[0], records[1:]
	case !numeric:
		return fmt.Errorf("line %d could be a header or a row of text; give --header or --header=false", records[0].line)
	default:
		return t.detectHeader(records)
	}
	return nil
}

// isTitle tells a title or a note from a row with full cells: it is short, and starts with words.
func isTitle(r record, full int) bool {
	first := r.cell(slices.IndexFunc(r.cells, func(cell string) bool { return strings.TrimSpace(cell) != "" }))
	short := r.filled() < full && r.filled() <= max(2, full/2)
	indexHeader := r.cell(0) == "" && r.filled() == full-1 // pandas leaves its index unnamed
	return short && !indexHeader && !isNumber(first) && !word.MatchString(first)
}

func skipTitles(records []record) []record {
	full, _ := commonest(records, record.filled)
	for len(records) > 0 && isTitle(records[0], full) {
		records = records[1:]
	}
	return records
}

// detectHeader takes only rows with no value at all for headers, so that a slip
// in the first row of values is an error and not a row lost.
func (t *table) detectHeader(records []record) error {
	first := slices.IndexFunc(records, func(r record) bool { return r.count(looksLikeValue) > 0 })
	if first < 0 {
		return fmt.Errorf("it holds no numbers; line %d starts with %.40q", records[0].line, records[0].cell(0))
	}
	// Unless told names, pandas numbers the columns, after an empty cell for its index.
	if r := records[0]; first == 0 && len(records) > 1 && r.length() > 1 {
		if r.cell(0) == "" && countsFrom(r.cells[1:], 0) {
			first = 1
		} else if countsFrom(r.cells, 0) && !countsFrom(records[1].cells, r.length()) {
			return fmt.Errorf("line %d counts from 0, so it could be a header or values; give --header or --header=false", r.line)
		}
	}
	if t.rows = records[first:]; first > 0 {
		t.header = records[0]
	}
	return nil
}

func countsFrom(cells []string, start int) bool {
	for i, cell := range cells {
		if strings.TrimSpace(cell) != strconv.Itoa(start+i) {
			return false
		}
	}
	return true
}

// usedColumns leaves out those that are empty throughout. It fails for a row of
// another length, whose cells may have slipped into the wrong columns.
func (t *table) usedColumns() (used []int, err error) {
	length, _ := commonest(t.rows, record.length)
	for column := range max(length, t.header.length()) {
		if t.header.cell(column) != "" || slices.ContainsFunc(t.rows, func(r record) bool { return r.cell(column) != "" }) {
			used = append(used, column)
		}
	}
	if len(used) == 0 {
		return nil, fmt.Errorf("line %d has %d cells, where others have %d", t.rows[0].line, t.rows[0].length(), length)
	}
	width := used[len(used)-1] + 1
	for _, r := range t.rows {
		if r.length() < width || (record{cells: r.cells[width:]}).filled() > 0 {
			return nil, fmt.Errorf("line %d has %d cells, where others have %d", r.line, r.length(), width)
		}
	}
	if t.header.cells != nil && t.header.length() < width {
		return nil, fmt.Errorf("the header on line %d has %d cells, but the rows have %d", t.header.line, t.header.length(), width)
	}
	return used, nil
}
