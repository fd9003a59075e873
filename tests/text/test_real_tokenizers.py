import random

import pytest
from support.scripted import WEATHER

from forerun.text.prompt import encode_prompt
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer import FileTokenizer

pytestmark = pytest.mark.real

SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
FRAGMENTS = [
    *["Hello", "it's", "1", "2025", "3.14", "½", "²", " ", "   ", "\n", "\n\n", "\t", "\r\n", ".", " ,"],
    *["日本語", "é", "e\u0301", "😀", "👩‍👩‍👧", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "</s>"],
]
TEXTS = ["".join(random.Random(seed).choices(FRAGMENTS, k=12)) for seed in range(200)]


@pytest.fixture(scope="module", params=[SMOLLM2, SMOLLM3, "openai-community/gpt2", "google-t5/t5-small"])
def folder(request, download):
    return download(request.param)


def test_ids_equal_those_of_transformers(folder, reference):
    ours, theirs = FileTokenizer(folder), reference(folder)
    assert ours.vocabulary() == theirs.get_vocab()
    for text in TEXTS:
        for add in (True, False):
            assert ours.encode(text, add_special_tokens=add) == theirs.encode(text, add_special_tokens=add)


def test_streamed_text_equals_decoded_text(folder):
    tokenizer = FileTokenizer(folder)
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=False)
        streamed = "".join(map(ReplyText(tokenizer, [], []).push, ids))
        assert streamed == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "variables"),
    [(SMOLLM2, {}), (SMOLLM3, {}), (SMOLLM3, {"enable_thinking": False, "tools": [WEATHER]})],
)
def test_a_chat_gets_the_ids_that_transformers_gives(download, reference, name, variables):
    folder = download(name)
    ours, theirs = FileTokenizer(folder), reference(folder)
    assert ours.end_token_ids == {theirs.eos_token_id}
    for roles in (["user"], ["system", "user", "assistant", "user"]):
        messages = [{"role": role, "content": text} for role, text in zip(roles, TEXTS, strict=False)]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
        assert encode_prompt(ours, messages, raw=False, template_variables=variables) == expected
