"""Whatever in a line changes the result is honoured or refused by name, and a user's own columns pass."""

import json

import pytest
from support import tiny
from support.batch import generated, read, write

USER = {"role": "user", "content": "a"}
FLAGS = {"seed": 1, "temperature": 0.9, "max_tokens": 12}
AS_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]


def system(text):
    return {"role": "system", "content": text}


def test_a_lines_system_text_reaches_the_model(batch, target, tmp_path):
    meant = [
        ({"prompt": "a", "system": "own"}, [system("own"), USER]),
        ({"messages": [USER], "system": [{"type": "text", "text": "own"}]}, [system("own"), USER]),
        ({"messages": [system("other"), USER], "system": "own"}, [system("own"), system("other"), USER]),
        ({"messages": [system("own"), USER], "system": "own"}, [system("own"), USER]),
        ({"prompt": "a", "system": ""}, [system("flag"), USER]),
    ]
    write(tmp_path / "in", [row for row, _ in meant])
    status, err = batch(*AS_FLAGS, "--system=flag")
    assert (status, "warning" in err) == (0, False)
    assert read(tmp_path / "out") == generated(target, [{"messages": chat} for _, chat in meant], **FLAGS)


def test_a_setting_in_another_servers_spelling_is_honoured(batch, target, tmp_path):
    schema = {"enum": ["yes", "no"]}
    meant = [
        ({"max_completion_tokens": 2}, {"max_tokens": 2}),
        ({"max_new_tokens": 3.0, "n": 1}, {"max_tokens": 3}),
        ({"n_predict": 4, "repeat_penalty": 1.5}, {"max_tokens": 4, "repetition_penalty": 1.5}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, {"schema": schema}),
        ({"guided_json": json.dumps(schema)}, {"schema": schema}),
        ({"guided_choice": ["ab", "cd"]}, {"choices": ["ab", "cd"]}),
        ({"guided_regex": "a+b"}, {"regex": "a+b"}),
        ({"logit_bias": [[70, 100]]}, {"logit_bias": {70: 100}}),
        ({"do_sample": False}, {"temperature": 0}),
    ]
    write(tmp_path / "in", [{"prompt": "a", **row} for row, _ in meant])
    status, err = batch(*AS_FLAGS)
    assert (status, "warning" in err) == (0, False)
    assert read(tmp_path / "out") == generated(target, [{"prompt": "a", **own} for _, own in meant], **FLAGS)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n=2"),
        ({"num_return_sequences": 3.0}, "n=3"),
        ({"structural_tag": "a+"}, "structural_tag"),
        ({"echo": True}, "echo"),
        ({"system": "own", "raw": True}, '"system" needs'),
        ({"system": "own", "prompt": [5, 6]}, '"system" needs'),
        ({"system": 7}, "system is 7"),
        ({"System Prompt": "own"}, "did you mean system?"),
        ({"max_completion_token": 2}, "did you mean max_completion_tokens?"),
        ({"Temprature": 0}, "did you mean temperature?"),
        ({"options": {"num_predict": 2}}, "options is not read"),
        ({"sampling_params": {"temperature": 0}}, "sampling_params is not read"),
        ({"format": {"type": "object"}}, "format is not read"),
        ({"reasoning": {"effort": "low"}}, "reasoning is not read"),
        ({"prompt": [{"from": "human", "value": "a"}]}, "has no role"),
    ],
)
def test_what_a_line_cannot_have_is_refused_by_name(batch, tmp_path, fields, named):
    write(tmp_path / "in", [{"prompt": "a", **fields}])
    status, err = batch()
    assert (status, named in err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_system_text_is_refused_by_name_where_the_model_has_no_template(batch, tmp_path):
    model = tiny.save(tmp_path / "base")
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    write(tmp_path / "in", [{"prompt": "a", "system": "own"}])
    assert batch("-m", model)[0] == 1
    assert '"system"' in read(tmp_path / "out")[0]["error"]["message"]


def test_a_users_own_columns_change_nothing(batch, target, tmp_path):
    own = {
        **dict.fromkeys(
            ["answer", "document", "User", "response", "reasoning", "format", "url", "body"], "x"
        ),
        "n_tokens": 3,
        "N": 3,
        "user": "ann",
        "model": "any",
        "custom_id": "a",
        "metadata": {"seed": 3},
        "options": {"A": "yes", "B": "no"},
        "parameters": {"n": 5},
        "constraints": ["short"],
    }
    write(tmp_path / "in", [{"prompt": "a", **own}])
    assert batch(*AS_FLAGS)[0] == 0
    assert read(tmp_path / "out") == generated(target, [{"prompt": "a"}], **FLAGS)


@pytest.mark.parametrize(
    ("own", "flags", "meant"),
    [
        ({"choices": ["ab", "cd"]}, [], {}),
        ({"choices": {"label": ["A"]}, "regex": "a+", "grammar": 4, "ebnf": "a", "Grammar": "good"}, [], {}),
        ({"choices": ["ab", "cd"]}, ["--choices=x", "--choices=y"], {"choices": ["x", "y"]}),
    ],
)
def test_a_data_sets_column_is_no_constraint(batch, target, tmp_path, own, flags, meant):
    others = dict.fromkeys([f"column{index}" for index in range(9)], 1)
    beside = posted("/completions", {"prompt": "a"}, **own)
    write(tmp_path / "in", [{"prompt": "a", **others, **own}, beside])
    status, err = batch(*AS_FLAGS, *flags)
    assert (status, "rename choices to guided_choice" in err) == (0, True)
    assert read(tmp_path / "out")[:1] == generated(target, [{"prompt": "a", **meant}], **FLAGS)


def posted(url, body, **beside):
    return {"custom_id": "a", "url": url, "body": body, **beside}


def test_a_setting_beside_a_body_is_refused_by_name(batch, tmp_path):
    write(tmp_path / "in", [posted("/completions", {"prompt": "a"}, max_tokens=2)])
    status, err = batch()
    assert (status, 'max_tokens is not read beside "body"' in err) == (2, True)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (posted("/completions", {"prompt": "a", "logprobs": 3}, topic="mine"), []),
        (posted("/completions", {"prompt": "a", "echo": True, "max_tokens": 0}), []),
        (posted("/chat/completions", {"messages": [USER], "lenience": 0.5}), ["--rule=rejection"]),
    ],
)
def test_an_odd_but_sound_line_does_not_pass_for_plainly_bad(batch, tmp_path, row, flags):
    write(tmp_path / "in", [row])
    status, err = batch("--max-tokens=2", *flags)
    assert (status, "warning" in err) == (0, False)


def test_an_openai_line_under_rejection_ties_the_job_to_its_drafter(batch, tmp_path):
    write(tmp_path / "in", [posted("/completions", {"prompt": "a", "rule": "rejection"})])
    assert batch("--draft=quantized")[0] == 0
    assert 'with --draft "quantized"' in batch("--draft=lookup")[1]


@pytest.mark.parametrize(
    ("flag", "fields", "meant"),
    [
        ("--no-thinking", {"reasoning_effort": "high"}, {"thinking": True}),
        ("--no-thinking", {"chat_template_kwargs": {"enable_thinking": True}}, {"thinking": True}),
        (
            "--thinking",
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"thinking": False},
        ),
        ("--temperature=2", {"num_beams": 3}, {"num_beams": 3}),
        ("--num-beams=3", {"temperature": 2}, {"temperature": 2}),
    ],
)
def test_a_field_overrules_a_flag_that_says_the_opposite(batch, tmp_path, flag, fields, meant):
    model = tiny.save(tmp_path / "model")
    template = tiny.TEMPLATE + "{{ enable_thinking }}"
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    asked = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 8}
    posted = {"custom_id": "a", "url": "/v1/chat/completions", "body": asked | fields}
    write(tmp_path / "in", [asked | fields, posted])
    assert batch("-m", model, flag)[0] == 0
    plain, answer = read(tmp_path / "out")
    assert [plain] == generated(model, [asked | meant])
    assert answer["response"]["body"]["choices"][0]["message"]["content"] == plain["text"]


@pytest.mark.parametrize(
    "fields", [{"max_tokens": "100"}, {"max_tokens": 0}, {"logprobs": True}, {"echo": "yes"}], ids=str
)
def test_completions_that_are_all_plainly_bad_write_nothing(batch, tmp_path, fields):
    write(tmp_path / "in", [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"} | fields}])
    status, err = batch()
    assert (status, next(iter(fields)) in err, (tmp_path / "out").exists()) == (2, True, False)


def test_prompts_that_are_lists_of_no_ids_write_nothing(batch, tmp_path):
    write(tmp_path / "in", [{"prompt": ["a", "b"]}, {"prompt": [1.5]}])
    assert (batch()[0], (tmp_path / "out").exists()) == (2, False)
