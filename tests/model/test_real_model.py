"""SmolLM2-135M, the smallest real checkpoint of the family."""

import numpy as np
import pytest
import torch
from support.table import RandomTrees, decode, finish, request
from support.tiny import exact
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.decoding.loop import Loop
from forerun.models.hub import locate
from forerun.models.siblings import sibling

pytestmark = pytest.mark.real
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sky blue?", "Repeat twice: 1234 cafés, 中文 and 😀.\n\n5 more."]


def test_ids_and_logprobs_agree_with_transformers():
    model, folder = forerun.load(NAME), locate(NAME)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in PROMPTS:
        text = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
        assert model.tokenize(prompt) == ids
        reply = model.generate(prompt, max_tokens=24, temperature=0.8, seed=1, logprobs=True)
        with torch.no_grad():
            logits = reference(torch.tensor([ids + reply.token_ids[:-1]])).logits[0, len(ids) - 1 :]
        expected = logits.log_softmax(-1)[range(len(logits)), reply.token_ids].numpy()
        gap = np.abs([record.logprob for record in reply.logprobs] - expected).mean()
        assert gap < 0.003


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafters_threads_and_company_change_no_bit(temperature):
    settings = {"max_tokens": 16, "temperature": temperature, "seed": 1, "top_logprobs": 3}
    with forerun.load(NAME, threads=1) as model:
        expected = [exact(model.generate(prompt, speculate=False, **settings)) for prompt in PROMPTS]
    with forerun.load(NAME, draft="quantized", threads=3) as model:
        fixed, planned = (model.generate_many(PROMPTS, draft_tokens=n, **settings) for n in (3, None))
    assert [exact(reply) for reply in fixed] == [exact(reply) for reply in planned] == expected
    assert all(reply.stats.accepted >= 4 for reply in fixed)


def test_random_trees_and_prompt_chunks_change_no_bit():
    model = forerun.load(NAME)
    engine, prompt = model._frontend.engine, model.tokenize(PROMPTS[0])
    plain = decode(engine, prompt, 16, temperature=0.8)
    guessing = request(
        engine, prompt, 16, temperature=0.8, draft=RandomTrees(0, prompt + plain.tokens, 49152)
    )
    [run] = finish(Loop(engine, prefill_chunk=5), guessing)
    assert (run.tokens, run.logits) == (plain.tokens, plain.logits)
    assert run.outcome.accepted > 3


def test_the_larger_models_of_the_family_know_this_sibling():
    config = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 24}
    assert sibling(config) == NAME
    assert sibling(config | {"vocab_size": 32000}) is None
