import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.vocabularies import save_t5_tokenizer

from forerun.engines.transformers.tokenizer import TransformersTokenizer
from forerun.errors import ForerunError
from forerun.text.grammar import matcher
from forerun.text.grammar.lark import lark
from forerun.text.grammar.matcher import Grammar, Vocabulary
from forerun.text.grammar.wanted import Wanted
from forerun.text.parsing.model_format import response_format
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer.tokenizer import FileTokenizer

END = 2
WORD = {"type": "string", "maxLength": 3}


def grammar(tokenizer, schema, may_think=False):
    """Over a table that is padded past the tokenizer's."""
    vocabulary = Vocabulary(tokenizer, len(tokenizer.vocabulary()) + 5, {END}, frozenset())
    return Grammar(
        vocabulary, lark(Wanted(schema, [], False, may_think, None), response_format(None, None), set())
    )


def accepts(tokenizer, schema, value):
    tokens = tokenizer.encode(
        value if isinstance(value, str) else json.dumps(value), add_special_tokens=False
    )
    mask = grammar(tokenizer, schema).allowed(tokens)
    return mask is not None and mask[END]


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("through_transformers", [False, True])
def test_every_allowed_walk_is_valid_json(make_folder, reference, kind, through_transformers):
    folder = make_folder(kind)
    tokenizer = TransformersTokenizer(reference(folder)) if through_transformers else FileTokenizer(folder)
    fixed = "abc é語 </s> a"
    schema = {"type": "array", "prefixItems": [{"const": fixed}, WORD], "minItems": 2, "maxItems": 2}
    walker, rng = grammar(tokenizer, schema), np.random.default_rng(0)
    for _ in range(10):
        reply, forced = [], 0
        while END not in reply:
            choices = np.flatnonzero(walker.allowed(reply)).tolist()
            if (token := walker.forced(reply)) is not None:
                assert choices == [token]
                forced += 1
            reply.append(int(rng.choice(choices)))
        first, second = json.loads("".join(map(ReplyText(tokenizer, [], []).push, reply)))
        assert (first, len(second) <= 3, forced > 8) == (fixed, True, True)
        assert max(reply) < len(tokenizer.vocabulary())


@pytest.fixture
def walk_t5(tmp_path):
    """Gives a random reply's text, over a vocabulary with no braces and no line break."""
    size, tokenizer = save_t5_tokenizer(tmp_path), FileTokenizer(tmp_path)
    vocabulary, rng = Vocabulary(tokenizer, size + 5, {1}, frozenset()), np.random.default_rng(0)

    def walk(schema):
        wanted = Wanted(schema, [], False, False, None)
        walker, reply = Grammar(vocabulary, lark(wanted, response_format(None, None), set())), []
        while not reply or not (walker.follow(reply) or reply[-1] == 1):
            mask = walker.allowed(reply)
            reply.append(int(rng.choice(size if mask is None else np.flatnonzero(mask))))
        return "".join(map(ReplyText(tokenizer, [0], []).push, reply))

    return walk


def test_a_vocabulary_without_braces_writes_what_it_can_spell(walk_t5):
    schema = {"type": "array", "prefixItems": [{"const": " a  é"}, WORD], "minItems": 2, "maxItems": 2}
    for _ in range(10):
        first, second = json.loads(walk_t5(schema))
        assert (first, len(second) <= 3) == (" a  é", True)


@pytest.mark.parametrize(
    ("schema", "cause"), [({"type": "object"}, "asks next, '{'"), ({"const": "a語b"}, "no token")]
)
def test_what_a_vocabulary_cannot_spell_is_an_error(walk_t5, schema, cause):
    for _ in range(10):
        with pytest.raises(ForerunError, match=cause):
            walk_t5(schema)


def test_an_answer_does_not_depend_on_the_questions_before_it(byte_level):
    item = {"type": "object", "properties": {"abc": WORD, "abd": {"type": "integer"}}}
    fresh = grammar(byte_level, {"type": "array", "items": item}, may_think=True)
    used, rng, replies = fresh.for_new_reply(), np.random.default_rng(0), [[]]
    for _ in range(1500):
        reply = replies[-1 if rng.random() < 0.9 else rng.integers(len(replies))]
        mask = fresh.for_new_reply().allowed(reply)
        assert used.forced(reply) == fresh.for_new_reply().forced(reply)
        assert np.array_equal(used.allowed(reply), mask)
        if mask is None:
            replies.append(reply[:-1])
        else:
            replies.append([*reply, int(rng.choice(np.flatnonzero(mask | (rng.random() < 0.05))))])
    assert max(map(len, replies)) > 20


def test_whitespace_cannot_run_on(byte_level):
    assert accepts(byte_level, {}, '\n\n{"a": [1, 2]}')
    assert not any(accepts(byte_level, {}, text) for text in (" " * 5 + "1", '{"a":  1}', "[\n1]", "{} "))


@pytest.mark.parametrize(
    ("more", "extra_allowed"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["b"]}, True),
        ({"allOf": [{"properties": {"b": {}}}]}, True),
        ({"anyOf": [{"properties": {"b": {}}}]}, True),
    ],
)
def test_an_object_gets_only_the_properties_that_its_schema_speaks_of(byte_level, more, extra_allowed):
    schema = {"type": "array", "items": {"type": "object", "properties": {"a": {}}, **more}}
    assert accepts(byte_level, schema, [{"a": 1, "b": 2}]) == extra_allowed


class CountedTokens(list):
    """Counts the tokens that are read from it."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


@pytest.mark.parametrize(
    ("schema", "value"), [({"type": "string"}, "d" * 600), ({"type": "array"}, [1] * 200)]
)
def test_a_token_reads_only_the_replys_end(byte_level, schema, value):
    target, reply = grammar(byte_level, schema), CountedTokens()
    draft = target.copy()
    for token in byte_level.encode(json.dumps(value), add_special_tokens=False):
        reply.reads = 0
        assert target.allowed(reply)[token]
        reply.append(END + 40)  # a draft token, which is rejected
        draft.forced(reply)
        reply[-1] = token
        assert np.array_equal(draft.allowed(reply), target.allowed(reply))
        target.follow(reply)
        assert reply.reads < 30


def test_draft_tokens_get_few_masks_where_those_are_costly(byte_level, monkeypatch):
    target = grammar(byte_level, {"type": "string"})
    draft, clock, real = target.copy(), [0.0], Grammar._allowed

    def costly(self, reply):
        clock[0] += 0.05
        return real(self, reply)

    monkeypatch.setattr(matcher, "time", SimpleNamespace(thread_time=lambda: clock[0]))
    monkeypatch.setattr(Grammar, "_allowed", costly)
    assert 10 <= sum(draft.allowed([]) is not None for _ in range(500)) <= 14
    assert all(target.allowed([]) is not None for _ in range(50))


def test_a_new_reply_shares_no_committed_token(byte_level):
    compiled = grammar(byte_level, {"enum": [123, 456]})
    first, second = compiled.for_new_reply(), compiled.for_new_reply()
    one, two, four, five = (byte_level.vocabulary()[digit] for digit in "1245")
    first.follow([one, two])
    assert second.allowed([one])[two]
    assert second.allowed([four])[five]


@pytest.mark.parametrize("text", ["abc d" * 2000, "語é" * 2000], ids=["ascii", "wide"])
def test_a_mask_tokenizes_only_the_start_of_a_long_forced_text(byte_level, monkeypatch, text):
    walker, encode, lengths, reply = grammar(byte_level, {"const": text}), byte_level.encode, [], []
    written = json.dumps(text, ensure_ascii=False)
    expected = encode(written, add_special_tokens=False)
    assert walker.continuing(written, []).allowed([])[END]
    monkeypatch.setattr(
        byte_level, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    for token in expected[:40]:
        assert not reply or np.flatnonzero(walker.allowed(reply)).tolist() == [token]
        reply.append(token)
    assert 0 < max(lengths) < 1100
