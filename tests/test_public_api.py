"""Programs written against a release keep working, so the public surface is pinned."""

import inspect
import sys

import ruda
from tests import public_api


def test_names_and_signatures_are_the_pinned_ones():
    pinned, present = set(public_api.PINNED.read_text().splitlines()), set(public_api.lines())
    assert sorted(pinned - present) == [], (
        "removed or changed; only optional arguments may be added"
    )
    assert sorted(present - pinned) == [], "new; pin with `python -m tests.public_api`"


def test_every_public_name_has_a_docstring():
    named = [(path, x) for path, x in public_api.entries() if x is not None and path[-2:] != "__"]
    assert [path for path, value in named if not inspect.getdoc(value)] == []


def test_a_star_import_hides_no_further_module_of_the_standard_library():
    assert sys.stdlib_module_names & set(ruda.__all__) <= {"profile"}  # which 0.1.0 had
