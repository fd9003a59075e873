import shutil

import pytest

from forerun.tools.batch.identity import digest_model


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json"]
)
def test_a_chat_template_in_any_place_is_part_of_the_model(target, tmp_path, file):
    path = shutil.copytree(target, tmp_path / "copy") / file
    path.parent.mkdir(exist_ok=True)
    path.write_text("{}")
    assert digest_model(tmp_path / "copy") != digest_model(target)
