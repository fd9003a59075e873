"""The manual's table of other libraries' names, against transformers and against our errors."""

import inspect
import re
from pathlib import Path

import pytest
import transformers

import forerun
from forerun import ForerunError
from forerun.settings.call import SETTINGS, checked
from forerun.settings.many import ManySettings

PAGE = (Path(__file__).parents[2] / "docs/porting.md").read_text()
ROWS = [line.split("|")[1:4] for line in PAGE.splitlines() if line.startswith("|")][2:]
OF_LOAD = inspect.signature(forerun.load).parameters


def keywords(cell):
    return re.findall(r"`(\w+)=", cell)


def test_the_table_names_only_keywords_that_exist():
    functions = transformers.GenerationMixin.generate, transformers.PreTrainedModel.from_pretrained
    functions += (transformers.PreTrainedTokenizerBase.apply_chat_template,)
    theirs = {
        *vars(transformers.GenerationConfig()),
        *re.findall(r"\w+", "".join(map(inspect.getsource, functions))),
    }
    assert {name for row in ROWS for name in keywords(row[0])} - theirs == set()
    ours = {*ManySettings.__annotations__, *OF_LOAD}
    assert {name for row in ROWS for name in keywords(row[2])} - ours == set()


def test_each_of_their_keywords_gets_an_error_that_names_ours(target):
    model, tried = forerun.load(target, draft="lookup"), 0
    for first, second, ours in ROWS:
        for name in set(keywords(first + second)) - {*SETTINGS, *OF_LOAD}:
            names = "|".join(re.findall(r"`(\w+)[=(]", ours))
            with pytest.raises(ForerunError, match=rf"'{name}'; .*\b({names})\b") as caught:
                model.generate("a", **{name: 1})
            assert not re.search("did you mean|the settings are", str(caught.value))
            tried += 1
    assert tried > 30


@pytest.mark.parametrize("name", ["length_penalty", "early_stopping", "forced_bos_token_id"])
def test_a_field_of_the_checkpoint_alone_is_not_taken_for_a_misspelling(name):
    with pytest.raises(ForerunError, match="only the checkpoint's generation config"):
        checked({name: 1})


@pytest.mark.parametrize(
    ("name", "way_out"),
    [("max_model_len", "context_length="), ("thread", "did you mean threads"), ("x", "are model, draft")],
)
def test_load_names_a_way_out_too(name, way_out):
    with pytest.raises(ForerunError, match=f"no argument '{name}'; .*{way_out}"):
        forerun.load("anything", **{name: 1})
