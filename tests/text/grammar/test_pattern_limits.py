import pytest

from forerun import ForerunError
from forerun.text.grammar.schema_limits import require_bounded
from forerun.text.grammar.user_grammars import of_grammar, of_regex

TOO_LONG = "has 4001 optional parts in a row"


@pytest.mark.parametrize(
    "part", ["a?", "a*?", "[)|]{0,3}", r"\p{L}{0,}", "(a|)", "(?:|a)", "(?P<n>a?)+", "(?s)a?"]
)
def test_every_spelling_of_an_optional_part_of_a_regex_counts(part):
    of_regex(f"x({part * 4000})y")
    with pytest.raises(ForerunError, match=TOO_LONG):
        of_regex(f"x({part * 4001})y")


@pytest.mark.parametrize(
    "part", ['"a"?', '["a"]', '("a"|)', '"a"~0..2', '"a"{0,2}', '"a"{,2}', '""', "/a?/i", "B", "looped"]
)
def test_every_spelling_of_an_optional_part_of_a_grammar_counts(part):
    rules = '\nB: C\nC: "a"*\nlooped: ("a" looped)?'
    of_grammar(f'start: "x" {f"{part} " * 4000} "y" {rules}')
    with pytest.raises(ForerunError, match=TOO_LONG):
        of_grammar(f'start: "x" {f"{part} " * 4001} "y" {rules}')


def test_a_run_goes_on_through_groups_and_names():
    with pytest.raises(ForerunError, match=TOO_LONG):
        of_regex(f"({'a?' * 100})" * 40 + "a?")
    with pytest.raises(ForerunError, match=TOO_LONG):
        of_grammar(f'start: {"B " * 40} C\nB: {"C " * 100}\nC: "a"?')


@pytest.mark.parametrize("part", ["a?b", "a?|", r"\?", "[?*]", "a{1,2}", r"\x{0}", "(a|b)"])
def test_parts_that_must_match_something_make_no_run(part):
    assert part in of_regex(part * 5000)


def test_spaces_join_a_run_only_where_they_are_ignored():
    of_regex("a? " * 4001)
    with pytest.raises(ForerunError, match=TOO_LONG):
        of_regex("(?x)" + "a? " * 4001)


@pytest.mark.parametrize("wide", [r"\p{Any}", r"[\s\S]", "[[^a]]", "[a-\uffff]", r"[a-\x{ffff}]"])
def test_wide_classes_that_ignore_case_are_counted_over_all_patterns(wide):
    of_regex(wide * 501)
    of_regex("(?i)" + wide * 500)
    for read, source in (
        (of_regex, "(?i)" + wide * 501),
        (of_grammar, "start:" + f" /{wide}/i" * 501),
        (require_bounded, {"anyOf": [{"pattern": f"(?i){wide}{index}"} for index in range(501)]}),
    ):
        with pytest.raises(ForerunError, match="501 Unicode classes"):
            read(source)


@pytest.mark.parametrize("narrow", ["[a-z]", "[^a]", r"[\w.]", "[à-ÿ]"])
def test_narrow_classes_have_no_limit(narrow):
    assert narrow in of_regex("(?i)" + narrow * 3000)
    require_bounded({"pattern": "(?i)" + narrow * 3000})
