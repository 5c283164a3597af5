package table

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// ColumnName names one of a tensor's columns so that [Read] finds it again.
func ColumnName(tensor string, column, columns int) string {
	if columns == 1 {
		return tensor
	}
	return tensor + "_" + strconv.Itoa(column)
}

var indexSuffix = regexp.MustCompile(`^(|[_. ]?\d+|\[\d+\])$`)

// namesake reports whether a column is named after the tensor, as x, x0, x_0 or x[0].
func (w Want) namesake(name string) bool {
	suffix, ok := strings.CutPrefix(strings.ToLower(name), strings.ToLower(w.Name))
	return ok && indexSuffix.MatchString(suffix)
}

func (w Want) asksFor(name string, orNamesake bool) bool {
	if w.Columns == nil {
		return orNamesake && w.namesake(name)
	}
	return slices.ContainsFunc(w.Columns, func(item string) bool {
		from, _, _ := strings.Cut(item, "..")
		return !isNumber(name) && strings.EqualFold(strings.TrimSpace(from), name)
	})
}

// choose returns the columns for a want. If it is the only one, it may have them all.
func (t *table) choose(w Want, used []int, alone bool) ([]int, error) {
	accept := func(columns []int) error { return w.Accepts(len(t.rows), len(columns)) }
	if w.Columns != nil {
		columns, err := t.resolve(w.Columns, used)
		if err == nil {
			err = accept(columns)
		}
		if err != nil {
			return nil, fmt.Errorf("--columns %s: %w", strings.Join(w.Columns, ","), err)
		}
		return columns, nil
	}
	all := used
	if t.header.cells != nil && t.header.cell(used[0]) == "" && len(used) > 1 { // the index that pandas and R write
		all = used[1:]
	}
	namesakes := slices.DeleteFunc(slices.Clone(used), func(column int) bool { return !w.namesake(t.header.cell(column)) })
	switch {
	case len(namesakes) > 1 && accept(namesakes) == nil:
		return namesakes, nil
	case alone && accept(all) == nil:
		return all, nil
	case len(namesakes) == 1 && accept(namesakes) == nil:
		return namesakes, nil
	case alone && t.delimiter == ',' && len(used) == 2 && accept(used[:1]) == nil:
		return nil, fmt.Errorf("%w; choose one with --columns, or if commas are decimal marks, give --delimiter ';'", accept(all))
	case alone:
		return nil, fmt.Errorf("%w; choose with --columns among %s", accept(all), t.listColumns(used))
	}
	return nil, fmt.Errorf("no columns are named after input %q and fit it; choose with --columns %s=LIST among %s", w.Name, w.Name, t.listColumns(used))
}

func (t *table) resolve(items []string, used []int) (columns []int, err error) {
	for _, item := range items {
		ends := strings.SplitN(item, "..", 2)
		from, err := t.column(ends[0], used)
		if err != nil {
			return nil, err
		}
		to, err := t.column(ends[len(ends)-1], used)
		if err != nil {
			return nil, err
		}
		if to < from {
			return nil, fmt.Errorf("%s runs backwards", item)
		}
		columns = append(columns, slices.DeleteFunc(slices.Clone(used), func(column int) bool { return column < from || column > to })...)
	}
	return columns, nil
}

// column takes a number as a position, even where the header's names are numbers.
func (t *table) column(name string, used []int) (int, error) {
	name = strings.TrimSpace(name)
	if n, err := strconv.Atoi(name); err == nil && slices.Contains(used, n-1) {
		return n - 1, nil
	} else if err == nil {
		return 0, fmt.Errorf("there is no column %d; the columns are %d..%d", n, used[0]+1, used[len(used)-1]+1)
	}
	matches := slices.DeleteFunc(slices.Clone(used), func(column int) bool { return name == "" || !strings.EqualFold(t.header.cell(column), name) })
	switch len(matches) {
	case 0:
		return 0, fmt.Errorf("there is no column %q; the columns are %s", name, t.listColumns(used))
	case 1:
		return matches[0], nil
	}
	return 0, fmt.Errorf("columns %d and %d are both named %q; give numbers", matches[0]+1, matches[1]+1, name)
}

// listColumns writes runs such as p0, p1, p2 as the range that would select them.
func (t *table) listColumns(used []int) string {
	if t.header.cells == nil {
		return fmt.Sprintf("%d..%d", used[0]+1, used[len(used)-1]+1)
	}
	const most = 20
	stem := func(i int) string { return strings.TrimRight(t.header.cell(used[i]), "0123456789") }
	var runs []string
	for i, end := 0, 0; i < len(used); i = end {
		for end = i + 1; end < len(used) && stem(end) == stem(i); {
			end++
		}
		run := t.header.cell(used[i])
		if end > i+1 {
			run += ".." + t.header.cell(used[end-1])
		}
		if runs = append(runs, strconv.Quote(run)); len(runs) == most && end < len(used) {
			return strings.Join(runs, ", ") + " and more"
		}
	}
	return strings.Join(runs, ", ")
}
