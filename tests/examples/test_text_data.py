"""The classifier example's CSV reader, on files as people save them."""

import argparse
import csv
import io

import pytest

from examples import text_data

ROWS = [["Très bien, merci", "good"], ['a "dull"\nfilm; NA', "bad"], ["007", "good"], ["NA", "bad"]]
EXPECTED = [text for text, _ in ROWS], [1, 0, 1, 0], ["bad", "good"]


def table(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def load(*arguments):
    parser = argparse.ArgumentParser()
    text_data.add_arguments(parser)
    return text_data.load(parser.parse_args(map(str, arguments)))


@pytest.fixture
def read(tmp_path):
    def read(content, *arguments):
        path = tmp_path / "texts.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, *arguments)

    return read


SAVED = {
    "plain": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "BOM": "\ufeff" + table(),
    "CRLF": table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "no last line break": table().rstrip(),
    "capitals": table(header=(" TEXT ", "Label")),
    "title": 'sep=;\nOur 12" records, by text and label\n\n' + table(delimiter=";"),
    "empty rows": table([[], *ROWS[:2], ["", ""], [" "], *ROWS[2:], []]),
    "other columns": table([[7, y, "a", x, ""] for x, y in ROWS], ("", "label", "by", "text", "")),
    "spaces after commas": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined files": table(ROWS[:2]) + table(ROWS[2:]),
    "joined files with BOMs": "".join("\ufeff" + table([row]) for row in ROWS),
    "a separator after each row": "text,label\n" + table(lineterminator=",\n").partition("\n")[2],
    "untidy labels": table([*ROWS[:2], ["007", " GOOD\xa0"], ["NA", "Bad "]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_result(read, name):
    assert read(SAVED[name]) == EXPECTED


def test_options_name_the_encoding_and_the_columns(read):
    content = table(header=("Review", "Stars")).encode("utf-16")
    options = "--text-column", "review", "--label-column", "stars", "--encoding", "utf-16"
    assert read(content, *options) == EXPECTED


def test_labels_stay_text_and_a_text_may_be_long(read):
    rows = [["word " * 40_000 + ".", label] for label in ("01", "1", "None") * 2]
    assert read(table(rows)) == ([rows[0][0]] * 6, [0, 1, 2] * 2, ["01", "1", "None"])


def test_numbered_classes_keep_their_numbers(read):
    _, labels, names = read(table([["a", label] for label in [*range(12)] * 2]))
    assert (labels, names) == ([*range(12)] * 2, [*map(str, range(12))])


def test_the_sample_is_read_by_default():
    texts, labels, names = load()
    assert (len(set(texts)), labels) == (60, [0, 1, 2] * 20)
    assert names == ["billing", "delivery", "login"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (table([]), "it has no rows"),
        (table(ROWS[::2]), r"two labels, but it has \['good'\]"),
        (table(header=("review", "stars")), r"--text-column .* starts \['review,stars'"),
        (table(header=("text", "label", "Label")), "line 1 has two columns named 'label'"),
        ("Title\n" + table() + "more,\n", "line 8 has no label"),
        (table() + " ,good\n", "line 7 has no text"),
        (table() + "yes, very,good\n", "line 7 has 3 cells, .* contains ',' in quotes"),
        (table() + '"unclosed,good\nnext,bad\n', "line 7 has a stray or unclosed quote"),
        (table() + '"so" good,good\n', "line 7 has a stray or unclosed quote"),
        (table() + '"so,good\nfar,bad\na 12",good\n', "line 7 has a stray .* down to line 9"),
        ('id\tlabel\ttext\n1\ta\t"so\n2\tb\tfar"\n3\tb\tc\n', "line 2 has a stray .* line 3"),
        ("label,text,note\na,b,\na,yes, very,\nb,c,\n", "line 3 has 4 cells, .* in quotes"),
        ("text,label\n1,a,good\n2,b,bad\n", "line 2 has 3 cells, .* name every column"),
        (table([["a", label] for label in ("-1", "-1.0") * 2]), r"labels -1 and -1\.0"),
        (table() + "fine,godo\n", "only line 7 has the label 'godo'"),
        (table([["a", label] for label in ("1", "1.0") * 2]), r"both the labels 1 and 1\.0"),
        (table().encode("cp1252"), "name its encoding with --encoding"),
    ],
)
def test_a_message_names_the_cause(read, content, message):
    with pytest.raises(SystemExit, match=rf"^cannot read .*texts\.csv: .*{message}"):
        read(content)


def test_bad_options(read, tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.csv: No such file"):
        load(tmp_path / "absent.csv")
    with pytest.raises(SystemExit, match="unknown encoding"):
        read(table(), "--encoding", "nonsense")
    with pytest.raises(SystemExit, match="both name 'Label'"):
        read(table(), "--text-column", "Label")
