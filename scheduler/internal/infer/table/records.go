package table

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"unicode/utf8"
)

// Dialect settles what [Read] would otherwise detect. Its fields are the command's flags.
type Dialect struct {
	Header             *bool
	Delimiter, Decimal string
}

// Validate names the flag that has a bad value.
func (d Dialect) Validate() error {
	if d.Decimal != "" && d.Decimal != "." && d.Decimal != "," {
		return fmt.Errorf("--decimal: got %q, want . or ,", d.Decimal)
	}
	if d.Delimiter != "" && (d.delimiter() == 0 || strings.ContainsAny(d.Delimiter, "\"\r\n")) {
		return fmt.Errorf("--delimiter: got %q, want one character, tab or space", d.Delimiter)
	}
	return nil
}

func (d Dialect) delimiter() rune {
	if r, size := utf8.DecodeRuneInString(d.Delimiter); size == len(d.Delimiter) && r != utf8.RuneError {
		return r
	}
	return map[string]rune{"tab": '\t', `\t`: '\t', "space": ' '}[d.Delimiter]
}

// A record is a row of the file that is not empty.
type record struct {
	line  int
	cells []string
}

func (r record) cell(column int) string {
	if column >= len(r.cells) {
		return ""
	}
	return strings.TrimSpace(r.cells[column])
}

func (r record) length() int { return len(r.cells) }

func (r record) count(matches func(cell string) bool) (n int) {
	for i := range r.cells {
		if matches(r.cell(i)) {
			n++
		}
	}
	return n
}

func (r record) filled() int { return r.count(func(cell string) bool { return cell != "" }) }

// split reads up to limit records.
func split(text string, delimiter rune, limit int) (records []record, err error) {
	reader := csv.NewReader(strings.NewReader(text))
	reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = delimiter, -1, delimiter != '\t'
	for len(records) < limit {
		cells, err := reader.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return records, err
		}
		line, _ := reader.FieldPos(0)
		if r := (record{line, cells}); r.filled() > 0 {
			records = append(records, r)
		}
	}
	return records, nil
}

// parse returns all the records, and what divides their cells.
func parse(text string, d Dialect, numeric bool) ([]record, rune, error) {
	if !strings.Contains(text, "\n") { // Excel's "Macintosh" CSV
		text = strings.ReplaceAll(text, "\r", "\n")
	}
	delimiter := d.delimiter()
	if first, rest, _ := strings.Cut(text, "\n"); strings.HasPrefix(first, "sep=") { // Excel's hint
		text, delimiter = "\n"+rest, cmp.Or(delimiter, Dialect{Delimiter: strings.TrimSuffix(first[len("sep="):], "\r")}.delimiter())
	}
	if delimiter == 0 {
		delimiter = detectDelimiter(text, numeric)
	}
	records, err := split(text, delimiter, math.MaxInt)
	if numeric && len(records) > 0 && records[0].filled() > 1 && records[0].count(looksLikeValue) == 0 {
		// numpy.savetxt puts "# " before a header.
		if first := &records[0]; delimiter == ' ' && first.cells[0] == "#" {
			first.cells = first.cells[1:]
		} else {
			first.cells[0] = strings.TrimPrefix(first.cells[0], "# ")
		}
	}
	return records, delimiter, err
}

// detectDelimiter picks the one that divides most rows alike. A comma loses a
// tie, since it may be a decimal mark.
func detectDelimiter(text string, numeric bool) rune {
	const sample = 200
	agreeing := func(delimiter rune) int {
		records, _ := split(text, delimiter, sample)
		if length, n := commonest(records, record.length); length > 1 {
			return n
		}
		return 0
	}
	best, most := ',', 0
	for _, delimiter := range "\t;|," {
		if n := agreeing(delimiter); n > most {
			best, most = delimiter, n
		}
	}
	if most == 0 && numeric && agreeing(' ') > 0 { // as numpy.savetxt writes
		return ' '
	}
	return best
}

// commonest returns the measure that most records have, the greatest in a tie, and how many do.
func commonest(records []record, measure func(record) int) (value, n int) {
	counts := map[int]int{}
	for _, r := range records {
		counts[measure(r)]++
	}
	for v, count := range counts {
		if count > n || count == n && v > value {
			value, n = v, count
		}
	}
	return value, n
}
