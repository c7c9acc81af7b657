"""States that a release saved open in this one, and go on with the same indices."""

import json

import pytest

from tests.frozen.cases import CASES, HERE, following


@pytest.mark.parametrize("name", sorted(path.stem for path in (HERE / "states").glob("*.json")))
def test_a_saved_state_goes_on_with_the_indices_it_always_did(name):
    expected = json.loads((HERE / "states" / f"{name}.next").read_text())
    assert len(expected) >= 20
    assert following(name) == expected


def test_every_case_has_its_files():
    assert {path.stem for path in (HERE / "states").glob("*.json")} == set(CASES)
