package table

import (
	"fmt"
	"strings"
	"testing"
)

// read returns the cells of one want of that width.
func read(text string, d Dialect, width int, want Want) (string, error) {
	want.Name, want.Accepts = "x", func(_, columns int) error {
		if columns != width {
			return fmt.Errorf("%d columns do not fit", columns)
		}
		return nil
	}
	blocks, err := Read(text, d, []Want{want})
	if err != nil {
		return "", err
	}
	var cells []string
	err = blocks[0].Each(func(cell string) error {
		cells = append(cells, cell)
		return nil
	})
	if len(cells) != blocks[0].Rows()*width && err == nil {
		panic("the cells do not fill the block")
	}
	return strings.Join(cells, " "), err
}

func TestEverySpellingOfATableReadsAlike(t *testing.T) {
	for name, text := range map[string]string{
		"plain":                "1.5,-2,3\n4,5,6000\n",
		"header":               "a,b,c\r\n1.5,-2,3\r\n4,5,6000",
		"old Macintosh":        "a,b,c\r1.5,-2,3\r4,5,6000\r",
		"semicolons":           "a;b;c\n1,5;-2;3\n4;5;6.000\n",
		"semicolons, points":   "1.5;-2;3\n4;5;6000\n",
		"quoted commas":        "\"1,5\",-2,3\n4,5,6000\n",
		"thousands":            "1.5,−2,3\n4,5,\"6,000\"\n",
		"spaced thousands":     "1,5\t-2\t3\n4\t5\t6\u202f000\n",
		"Excel's hint":         "sep=|\r\n1.5|-2|3\r\n4|5|6000\r\n",
		"numpy.savetxt":        "# a b c\n1.5 -2 3\n4   5 6000\n",
		"titles":               "2024 survey,,\nExported:,2024,\n,,\na,b,c\n1.5,-2,3\n4,5,6000\n",
		"title and no header":  "Survey\n\n1.5,-2,3\n4,5,6000\n",
		"notes":                "a,who,b,c\n1.5,Ann,-2,3\n4,,5,6000\n",
		"shuffled":             "x10,x1,x2\n3,1.5,-2\n6000,4,5\n",
		"units":                "a,b,c\nkg,m,s\n1.5,-2,3\n4,5,6000\n",
		"empty rows, margins":  ",a,b,c,\n,1.5, -2 ,3,\n,,,,\n\n,4,5,6000,\n",
		"pandas' index":        ",a,b,c\n0,1.5,-2,3\n1,4,5,6000\n",
		"pandas' numbers":      ",0,1,2\n0,1.5,-2,3\n1,4,5,6000\n",
		"named after a tensor": "id,X0,x_1,x[2],note\n7,1.5,-2,3,\n8,4,5,6000,\"a, b\"\n",
	} {
		if got, err := read(text, Dialect{}, 3, Want{}); got != "1.5 -2 3 4 5 6000" || err != nil {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestDoubtsAndFlags(t *testing.T) {
	const named = "Title\nid,P0,p1,p2,id\n1,2,3,4,5\n"
	for _, test := range []struct {
		text    string
		dialect Dialect
		width   int
		want    Want
		result  string // or part of an error, after a !
	}{
		{text: "1;1,234\n", width: 2, result: "!line 1, column 2: 1,234 could have decimals or thousands"},
		{text: "1;1.234\n", width: 2, result: "!could have decimals or thousands"},
		{text: "1,1.234\n", width: 2, result: "1 1.234"},
		{text: "1;1,234\n", dialect: Dialect{Decimal: ","}, width: 2, result: "1 1.234"},
		{text: "1;1,234\n", dialect: Dialect{Decimal: "."}, width: 2, result: "1 1234"},
		{text: "a;b\n1,5;2.25\n", width: 2, result: `!line 2, column 2 ("b"): got "2.25", want a number with ","`},
		{text: "a\n1,5\n2,5\n", width: 1, result: "!if commas are decimal marks"},
		{text: "a\n1,5\n2,5\n", dialect: Dialect{Delimiter: ";"}, width: 1, result: "1.5 2.5"},
		{text: "0,1\n7,8\n", width: 2, result: "!line 1 counts from 0"},
		{text: "0,1\n2,3\n", width: 2, result: "0 1 2 3"},
		{text: "0,1\n7,8\n", dialect: Dialect{Header: new(true)}, width: 2, result: "7 8"},
		{text: "0,1\n7,8\n", dialect: Dialect{Header: new(false)}, width: 2, result: "0 1 7 8"},
		{text: "l,2\n3,4\n", width: 2, result: "l 2 3 4"}, // for the caller to refuse, and not taken for a header
		{text: "1,2\n3\n4,5\n", width: 2, result: "!line 2 has 1 cells, where others have 2"},
		{text: "1,2\n3,4,5\n6,7\n", width: 2, result: "!line 2 has 3 cells"},
		{text: "1,\n3,4\n", width: 2, result: "!line 1, column 2: the cell is empty"},
		{text: "1,2\n3,\"4\n", width: 2, result: "!line 2"},
		{text: "who,a\nAnn,1\nTotal,1\n", width: 1, result: "!line 3 looks like a row of totals"},
		{text: "p1,p0\n7,8\n", width: 2, result: "!give --columns p0..p1 for that order, or --columns 1..2"},
		{text: "p1,id,p0\n7,1,8\n", width: 2, want: Want{Columns: []string{"p0..p1"}}, result: "8 7"},
		{text: "p1,p0\n7,8\n", width: 2, want: Want{Columns: []string{"1..2"}}, result: "7 8"},
		{text: "a,b\n", width: 2, result: "!it holds no numbers"},
		{text: ",,\n", width: 2, result: "!it has no rows"},
		{text: named, width: 2, result: `!5 columns do not fit; choose with --columns among "id", "P0", "p1..p2", "id"`},
		{text: named, width: 3, want: Want{Columns: []string{"p0..P2"}}, result: "2 3 4"},
		{text: named, width: 3, want: Want{Columns: []string{"5", " 2..3"}}, result: "5 2 3"},
		{text: named, width: 1, want: Want{Columns: []string{"p9"}}, result: `!there is no column "p9"`},
		{text: named, width: 1, want: Want{Columns: []string{"0"}}, result: "!there is no column 0; the columns are 1..5"},
		{text: named, width: 1, want: Want{Columns: []string{"id"}}, result: "!columns 1 and 5 are both named"},
		{text: named, width: 1, want: Want{Columns: []string{"p2..p0"}}, result: "!runs backwards"},
		{text: "one two\n3\n", width: 1, want: Want{Text: true}, result: "!could be a header or a row of text"},
		{text: "one two\nx\n", width: 1, want: Want{Text: true}, result: "!could be a header or a row of text"},
		{text: "one two\n3\n", dialect: Dialect{Header: new(false)}, width: 1, want: Want{Text: true}, result: "one two 3"},
		{text: "x\none two\n3\n", width: 1, want: Want{Text: true}, result: "one two 3"},
	} {
		got, err := read(test.text, test.dialect, test.width, test.want)
		if text, failure := strings.CutPrefix(test.result, "!"); failure && (err == nil || !strings.Contains(err.Error(), text)) || !failure && (got != text || err != nil) {
			t.Errorf("%q: got %q, %v, want %q", test.text, got, err, test.result)
		}
	}
}

func FuzzReadNeverPanics(f *testing.F) {
	f.Add("Title\na;b\n1,5;2\n", "a..b", false)
	f.Add(",0,1\n0,\"x\",2\n", "", true)
	f.Fuzz(func(_ *testing.T, text, columns string, isText bool) {
		want := Want{Text: isText}
		if columns != "" {
			want.Columns = strings.Split(columns, ",")
		}
		_, _ = read(text, Dialect{}, 2, want)
	})
}
