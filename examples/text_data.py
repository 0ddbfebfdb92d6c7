"""Labelled texts from a CSV file, as people and spreadsheets save it."""

import csv
import math
import re
import unicodedata
from collections import Counter
from pathlib import Path

SAMPLE = Path(__file__).with_name("support_messages.csv")
SEPARATORS = ",;\t|"


def add_arguments(parser):
    parser.add_argument(
        "csv", nargs="?", type=Path, default=SAMPLE, help="by default, 60 model-labelled messages"
    )
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file; by default UTF-8")


def key(name):
    """What stays of a column's name or a label without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(lines, wanted):
    """The number of lines above the one that names the wanted columns, and its separator."""
    for at, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if set(wanted) <= set(map(key, cells)):
                return at, separator
    start = [line.strip()[:80] for line in lines if line.strip()][:3]
    if not start:
        raise ValueError("it is empty")
    raise ValueError(
        f"no line names the columns {wanted[0]!r} and {wanted[1]!r}, with one of {SEPARATORS!r} "
        f"between them; add a header, or give --text-column and --label-column. It starts {start}"
    )


def numbered_rows(lines, skipped, separator):
    """Each row that is not empty, with the numbers of its lines."""
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            cells, end = [cell.strip() for cell in row], skipped + reader.line_num + 1
            if any(cells):
                yield range(line, end), cells
            line = end
    except csv.Error as error:
        raise quote_error(line, error) from None


def quote_error(line, detail):
    return ValueError(
        f"line {line} has a stray or unclosed quote ({detail}); put a text that has quotes "
        'in quotes, and double its own, as in "a ""good"" film"'
    )


def check_widths(rows, header, wanted, separator):
    """A separator inside a text without quotes moves the rest of its row to the right."""
    last_named = max(at for at, name in enumerate(header) if name)
    last_wanted = max(map(header.index, wanted))
    usual = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0
    for span, cells in rows:
        is_wide = len(cells) > max(usual, len(header))
        if any(cells[(last_wanted if is_wide else last_named) + 1 :]):
            raise ValueError(
                f"line {span[0]} has {len(cells)} cells, but the header names {last_named + 1}; "
                f"put a text that contains {separator!r} in quotes, or name every column"
            )


def check_spans(rows, lines, label_at, separator):
    """A stray quote that a later row happens to close makes one text of the rows in between."""
    labels = {key(cells[label_at]) for _, cells in rows if any(cells[label_at : label_at + 1])}
    for span, _ in rows:
        # The padding gives each line a cell in the labels' column.
        split = (lines[line - 1].split(separator) + [""] * label_at for line in span)
        if len(span) > 1 and all(key(cells[label_at]) in labels for cells in split):
            raise quote_error(span[0], f"it joins the rows down to line {span[-1]}")


def labelled_rows(lines, columns):
    """The line, the text and the label of each row below the header."""
    wanted = [key(name) for name in columns]
    skipped, separator = find_header(lines, wanted)
    (_, names), *rows = numbered_rows(lines, skipped, separator)
    header = [key(name) for name in names]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise ValueError(f"line {skipped + 1} has two columns named {twice[0]!r}; rename one")
    check_widths(rows, header, wanted, separator)
    check_spans(rows, lines, header.index(wanted[1]), separator)
    for (line, *_), cells in rows:
        text, label = (dict(zip(header, cells)).get(name, "") for name in wanted)
        if not (text and label):
            raise ValueError(
                f"line {line} has no {'label' if text else 'text'}; fill it in, or delete the row"
            )
        if [key(text), key(label)] != wanted:  # files that were joined repeat the header
            yield line, text, label


def number(label):
    """The value of a label such as 7, -1 or 2.50, and infinity for any other."""
    return float(label) if re.fullmatch(r"[-+]?\d+(\.\d*)?", label) else math.inf


def parse(lines, columns):
    """The texts, the number of each one's class, and the names of the classes."""
    csv.field_size_limit(2**31 - 1)  # by default, a text of 128 KiB is an error
    lines = [line.removeprefix("\ufeff") for line in lines]  # each of several joined files has one
    rows = list(labelled_rows(lines, columns))
    spellings = {}
    for _, _, label in rows:
        spellings.setdefault(key(label), Counter())[" ".join(label.split())] += 1
    classes = sorted(spellings, key=lambda name: (number(name), name))  # so that 2 is before 10
    names = [spellings[name].most_common(1)[0][0] for name in classes]
    if len(classes) < 2:
        raise ValueError(f"a classifier needs at least two labels, but it has {names or 'no rows'}")
    for line, _, label in rows:
        if spellings[key(label)].total() == 1:
            raise ValueError(
                f"only line {line} has the label {label!r}, and training and validation need a "
                "row each; correct it, or add another"
            )
    for name in classes:  # pandas writes 1.0 for 1 in a column that had a gap
        if number(name) < math.inf and f"{name}.0" in spellings:
            raise ValueError(f"it has both the labels {name} and {name}.0; write them one way")
    numbers = {name: at for at, name in enumerate(classes)}
    return [text for _, text, _ in rows], [numbers[key(label)] for _, _, label in rows], names


def load(args):
    if key(args.text_column) == key(args.label_column):
        raise SystemExit(f"--text-column and --label-column both name {args.text_column!r}")
    try:
        with args.csv.expanduser().open(encoding=args.encoding) as file:
            return parse(list(file), (args.text_column, args.label_column))
    except OSError as error:
        problem = error.strerror
    except (LookupError, UnicodeError) as error:
        problem = f"{error}; save it as CSV in UTF-8, or name its encoding with --encoding"
    except ValueError as error:
        problem = error
    raise SystemExit(f"cannot read {args.csv}: {problem}")
