"""The manual's examples run as they are written, in a folder where its models' names are tiny models."""

import json
import re
import shlex
import tomllib
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from markdown_it import MarkdownIt
from support import adapters, architectures, families, gguf_files, tiny
from support.server import serving

import forerun
from forerun.cli.flags import DEFAULT_MODEL
from forerun.cli.main import app, main
from forerun.models import families as known

ROOT = Path(__file__).parent.parent
PAGES = sorted(str(page.relative_to(ROOT)) for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
NOT_RUN = {
    r"python3 -m venv |\. \.venv/bin/activate$|pipx? install ": "it installs, as .ci/run and .ci/packages do",
    r"(FORERUN_CASES=\S+ )?(pytest|ruff|mypy|lint-imports)( |$)": "it is a check, as this test is",
    r"python benchmarks/": "it times real models for minutes",
    r"guidellm run |lm_eval ": "it is another project's harness",
    r"ANTHROPIC_BASE_URL=.* claude$": "it is another project's agent",
    r"forerun batch .* --ray$": "it starts a cluster, as cli/batch/test_batch_ray.py does",
    r"forerun rm ": "the models here are folders; models/hub/test_commands.py removes cached ones",
    r"forerun .* --engine cuda": "it needs a GPU",
}
ADDRESS = "http://127.0.0.1:8000"
PET = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}}, "required": ["name"]}
FILES = {
    "prompt.txt": "Why is the sky blue?",
    "store.py": "class Store:\n    pass",
    "pet.json": json.dumps(PET),
    "tools.json": json.dumps([{"type": "function", "function": {"name": "adopt", "parameters": PET}}]),
    "texts.jsonl": '{"prompt": "Tom purrs."}',
    "clips.jsonl": '{"audio": "talk.mp3"}',
}


def parse(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page):
    return [(token.info, token.content) for token in parse(page) if token.type == "fence"]


def commands(script):
    for line in script.replace("\\\n", " ").replace(".venv/bin/forerun", "forerun").splitlines():
        for command in line.split(" && "):
            if words := shlex.split(re.sub(r"^\.venv/bin/", "", command), comments=True):
                yield words


def is_left_out(words):
    return any(re.match(pattern, " ".join(words)) for pattern in NOT_RUN)


def save_models():
    # So many tokens end a reply that each is short.
    ends = {"eos_token_id": list(range(225, tiny.END + 1))}
    sizes = {"max_position_embeddings": 2000, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    for seed, size in enumerate(["1.7B", "360M", "135M"]):
        name = f"SmolLM2-{size}-Instruct"
        folder = tiny.save(Path("HuggingFaceTB", name), seed=seed, generation=ends, **sizes)
        Path(f"bartowski/{name}-GGUF").mkdir(parents=True)
        for file in (f"{name}-Q8_0.gguf", f"bartowski/{name}-GGUF/{name}-Q4_K_M.gguf"):
            gguf_files.save(Path(file), folder, metadata={"llama.context_length": 100})
    Path("my-model").symlink_to(DEFAULT_MODEL)
    adapters.by_hand(Path("my-adapter"), width=64, inner=96, base_model_name_or_path=DEFAULT_MODEL)
    marks = {
        "lang_to_id": {"<|en|>": 240, "<|de|>": 241},
        "task_to_id": {"translate": 250, "transcribe": 251},
    }
    marks |= {"no_timestamps_token_id": 258, "is_multilingual": True}
    for kind, names, fields in (
        ("gpt2", ["openai-community/gpt2", "distilbert/distilgpt2"], {}),
        ("t5", ["google/flan-t5-base"], {}),
        ("bart", ["facebook/bart-large-cnn"], {}),
        ("whisper", ["openai/whisper-small", "openai/whisper-tiny"], {"max_target_positions": 24}),
    ):
        for name in names:
            model = architectures.build(kind, generation=marks if kind == "whisper" else {}, **fields)
            model.generation_config._from_model_config = False  # or loading would drop the marks
            model.save_pretrained(name)
            tiny.save_tokenizer(Path(name))
            if kind == "whisper":
                transformers.WhisperFeatureExtractor().save_pretrained(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        save_models()
        for name, text in FILES.items():
            Path(name).write_text(text)
        Path("questions.jsonl").write_text(
            next(text for kind, text in blocks("docs/batches.md") if kind == "json")
        )
        Path("reviews.csv").write_text(
            next(text for kind, text in blocks("docs/batches.md") if kind == "text")
        )
        for name in ("talk.mp3", "rede.wav"):
            soundfile.write(name, np.sin(np.arange(8000) / 9) / 2, 16_000)
        return Path.cwd()


def run_command(words, monkeypatch):
    words = [re.sub(r"\$\(cat (\S+)\)", lambda found: Path(found[1]).read_text(), word) for word in words]
    words, source = (words[:-2], words[-1]) if words[-2] == "<" else (words, "prompt.txt")
    with Path(source).open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("sys.argv", words)
        with pytest.raises(SystemExit) as ended:
            main()
    assert not ended.value.code, words


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_examples_run(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "empty"))
    monkeypatch.setattr("warnings.showwarning", warnings.showwarning)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # What the pages leave to the reader: imports, an article, and the names around a family's function.
    names = vars(known.llama) | {"forerun": forerun, "transformers": transformers, "article": "It rained."}
    url = None
    with ExitStack() as stack:
        for kind, text in blocks(page):
            assert kind in ("python", "sh", "json", "text")
            if kind == "python":
                assert url or ADDRESS not in text
                exec(text.replace(ADDRESS, url or ""), names)
            for words in commands(text) if kind == "sh" else ():
                if is_left_out(words):
                    continue
                assert words[0] == "forerun", f"Run {words} here, or give the reason in NOT_RUN."
                if words[1] == "serve":
                    url = stack.enter_context(serving(*words[2:] or [DEFAULT_MODEL])).url
                else:
                    run_command(words, monkeypatch)


@pytest.mark.filterwarnings("ignore:Ignoring unknown fields")
def test_the_example_of_a_family_is_qwen3(monkeypatch):
    [text] = [text for _, text in blocks("docs/models.md") if text.startswith("def mine")]
    exec(text, names := dict(vars(known.llama)))
    settings = {"max_tokens": 4, "logprobs": True, "speculate": False}
    expected = forerun.load(families.saved("qwen3")).generate([1, 2, 3], **settings)
    monkeypatch.setitem(known._FAMILIES, "qwen3", names["mine"])
    found = forerun.load(families.saved("qwen3")).generate([1, 2, 3], **settings)
    assert tiny.exact(found) == tiny.exact(expected)


def test_commands_that_do_not_run_name_real_flags_extras_and_scripts():
    scripts = [text for page in PAGES for kind, text in blocks(page) if kind == "sh"]
    left_out = [words for script in scripts for words in commands(script) if is_left_out(words)]
    assert all(any(re.match(pattern, " ".join(words)) for words in left_out) for pattern in NOT_RUN)
    for program, *words in left_out:
        if program == "forerun":
            app.commands[words[0]].make_context(words[0], words[1:])
        elif program == "python":
            assert (ROOT / words[0]).is_file()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for page in PAGES:
        for named in re.findall(r'"\.\[([\w,]+)\]"', (ROOT / page).read_text()):
            assert set(named.split(",")) <= set(extras), page


def anchors(page):
    """As GitHub makes them."""
    tokens = parse(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    inline = [child for token in parse(page) for child in token.children or ()]
    for link in filter(None, (token.attrs.get("href") or token.attrs.get("src") for token in inline)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            path = (ROOT / page).parent / name if name else ROOT / page
            assert path.exists(), link
            assert not anchor or anchor in anchors(path), link
