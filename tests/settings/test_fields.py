"""The table of fields, beside the manual and the makers' own lists."""

import re
from pathlib import Path

import pytest
import transformers
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from forerun.settings.fields import FIELDS, GENERATION_CONFIG


def test_the_manual_gives_each_field_its_verdict():
    page = (Path(__file__).parents[2] / "docs" / "fields.md").read_text()
    rows = re.findall(r"^\| (honoured|refused|metadata) \|([^|]*)\|", page, re.MULTILINE)
    listed = [(name, verdict) for verdict, names in rows for name in re.findall(r"`(\w+)`", names)]
    assert sorted(listed) == sorted((name, field.verdict) for name, field in FIELDS.items())


@pytest.mark.large  # a new release of either may add a field, which should not fail an unrelated change
def test_the_table_has_each_field_of_openais_client_and_of_transformers():
    for module in (completion_create_params, chat_create_params):
        assert module.CompletionCreateParamsBase.__annotations__.keys() <= FIELDS.keys()
    assert transformers.GenerationConfig().to_dict().keys() - GENERATION_CONFIG.keys() <= {
        "_from_model_config"
    }
