import pytest
from llguidance import LLMatcher

from forerun.text.grammar.gbnf import as_lark
from forerun.text.grammar.matcher import _bytes

NESTED = """
root ::= list  # a comment, with ::= and "
list ::= "[" gap (
    item ("," gap item)*
  )? "]"
item ::= list | 2-Digits
2-Digits ::= [0-9]{ 2 }
gap ::= | " " |
  "\\n"
"""


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        (NESTED, ["[]", "[ 12,\n[34,[]]]"], ["[1]", "[12", "[12,]", "[  12]"]),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        (r'root ::= "\u00e9\x41\U0001F600\[\"\\#/\t"', ['éA😀["\\#/\t'], ["é"]),
        (r"root ::= [\u0041-\x43\]/&&~~^[-]+", ["ABC]/&~^[-"], ["D", "\\"]),
        (r"root ::= [^a\-c\n] .", ["b\n", "éé"], ["aa", "-a", "\na", "b"]),
        ('root ::= start Start ""\nstart ::= "a"{2,}\nStart ::= "b"{0,1}', ["aa", "aaab"], ["ab", "aabb"]),
        ('root ::= "a" root "b" |', ["", "aabb"], ["aab"]),
    ],
)
def test_it_matches_what_gbnf_means(gbnf, good, bad):
    def matches(text):
        matcher, data = LLMatcher(_bytes(), as_lark(gbnf)), list(text.encode())
        assert not matcher.get_error()
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    assert [text for text in (*good, *bad) if matches(text)] == good
