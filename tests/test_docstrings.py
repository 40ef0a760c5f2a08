"""Public docstrings match their signatures, and the API reference matches the docstrings."""

import inspect

import pytest

import fastreg
from tools import api_reference


def get_documented_parameters(item):
    text = api_reference.parse_sections(item).get("Parameters", "")
    entries = api_reference.parse_entries(text)
    return [name.strip(" *") for names, _, _ in entries for name in names.split(",")]


def get_parameter_names(item):
    return [parameter.name for parameter in api_reference.get_parameters(item)]


@pytest.mark.parametrize("name", fastreg.__all__)
def test_docstring_matches_signature(name):
    item = getattr(fastreg, name)
    assert item.__doc__
    if api_reference.is_called_by_users(item) or get_documented_parameters(item):
        assert get_documented_parameters(item) == get_parameter_names(item)


@pytest.mark.parametrize(
    "name", [n for n in fastreg.__all__ if inspect.isclass(getattr(fastreg, n))]
)
def test_method_docstrings_match_signatures(name):
    for label, member, _ in api_reference.iter_members(getattr(fastreg, name)):
        if api_reference.is_callable(member):
            assert inspect.getdoc(member), label
            assert get_documented_parameters(member) in ([], get_parameter_names(member)), label


def test_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render_page(), (
        "run `make docs`"
    )
