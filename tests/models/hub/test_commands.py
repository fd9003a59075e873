"""`forerun models`, `pull` and `rm`"""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from support import adapters, dflash, families, gguf_files, mtp, tiny
from support.hub import MAIN, NAME, TAGGED, UNWANTED, cache_by_hand, contents
from support.terminal import Terminal

import forerun
from forerun import ForerunError
from forerun.cli.main import app
from forerun.loading import drafters, head_files, room
from forerun.models.hub.cache import repository_folder

SIZES = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
WHOLE = {"config.json": b"{}", "model.safetensors": b"w" * 2000}
GGUFS = {"m-Q4_0.gguf": b"4", "Q8_0/m-00001-of-00002.gguf": b"81", "Q8_0/m-00002-of-00002.gguf": b"82"}


def run(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def listed():
    return {each.pop("name"): each for each in json.loads(run("models", "--json").stdout)}


def everything(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def pair(hub, tmp_path, monkeypatch):
    """The repository's v1 is a target, and its main branch is that one's sibling."""
    hub.commits[MAIN] = contents(tiny.save(tmp_path / "small", **SIZES)) | UNWANTED
    hub.commits[TAGGED] = (
        contents(tiny.save(tmp_path / "big", **SIZES, num_hidden_layers=8, shards=2)) | UNWANTED
    )
    monkeypatch.setattr(
        drafters, "sibling", lambda config: NAME if config["num_hidden_layers"] == 8 else None
    )


def test_pull_fetches_just_what_a_load_does_and_starts_nothing(hub, pair, monkeypatch):
    forerun.load(NAME, revision="v1", threads=1)
    loaded, hub.fetched = hub.fetched, []
    shutil.rmtree(constants.HF_HUB_CACHE)
    with monkeypatch.context() as patch:
        patch.delattr("forerun.loading.graph_model.GraphModel.start")
        assert f"and so is its drafter {NAME}" in run("pull", NAME, "--revision=v1").stderr
    assert hub.fetched == loaded
    hub.requests.clear()
    run("pull", "tiny", "--revision=v1")
    assert forerun.load(NAME, revision="v1", threads=1)._frontend.pair.draft.engine
    assert hub.requests == []


def test_pull_leaves_out_a_drafter_that_is_unwanted_or_would_not_fit_beside_the_model(hub, pair, monkeypatch):
    run("pull", NAME, "--revision=v1", "--draft=lookup")
    monkeypatch.setattr(drafters, "free_memory", lambda: 1_200_000)  # enough for the sibling alone
    with pytest.warns(UserWarning, match="too little memory"):
        assert "drafter" not in run("pull", NAME, "--revision=v1").stderr
    assert "model.safetensors" not in hub.fetched


def test_pull_refuses_before_the_weights_as_a_load_does(hub, pair, monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: 1000)
    with pytest.raises(ForerunError, match="of memory"):
        run("pull", NAME)
    assert "model.safetensors" not in hub.fetched
    assert listed()[NAME]["kind"] == "incomplete"


@pytest.mark.parametrize("drafter", ["sibling", "head"])
def test_pull_fails_if_the_hub_is_out_of_reach_for_the_drafter(hub, pair, monkeypatch, drafter):
    if drafter == "head":
        monkeypatch.setattr(head_files, "published_head", lambda *given: NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ForerunError, match=r"its drafter is not: .* offline"):
        run("pull", "./big")


def test_pull_prefers_a_head_as_a_load_does(hub, monkeypatch):
    hub.commits[MAIN] = contents(dflash.random_head("dflash", target := families.saved("qwen3")))
    monkeypatch.setattr(head_files, "published_head", lambda *given: NAME)
    monkeypatch.setattr(drafters, "sibling", lambda config: "never/asked")
    run("pull", str(target))
    cache_by_hand("a/target", contents(target))
    assert (listed()[NAME]["kind"], listed()["a/target"]["drafter"]) == ("head", NAME)


def test_models_gives_each_entry_with_what_a_load_would_choose(hub, pair, tmp_path, monkeypatch):
    assert "No model is cached" in run("models").stderr
    big, small = contents(tmp_path / "big"), contents(tmp_path / "small")
    gguf = gguf_files.save(tmp_path / "file", tmp_path / "big", "F16").read_bytes()

    def other(**config):
        return WHOLE | {
            "config.json": json.dumps({"model_type": "new", "num_hidden_layers": 1, **config}).encode()
        }

    cache_by_hand("a/big", big)
    cache_by_hand("a/small", small, ref="v2")
    cache_by_hand("a/gguf", {"m-F16.gguf": gguf, "m-Q4_0.gguf": b"GGUF", "m-Q8_0-00001-of-00002.gguf": b""})
    cache_by_hand("b/new", other(architectures=["NewForCausalLM"]))
    cache_by_hand("b/bert", other(architectures=["BertModel"]))
    cache_by_hand("b/images", {"unet/weights.bin": b"u"})
    cache_by_hand("b/lora", contents(adapters.by_hand(tmp_path / "lora", width=96, inner=128)))
    (repository_folder("a/small").parent / "datasets--a--b/snapshots").mkdir(parents=True)
    shown = run("models")
    assert [line.split("  ")[0] for line in shown.stdout.splitlines()[1:]] == [
        *["a/big", "a/gguf:F16", "a/gguf:Q4_0", "a/gguf:Q8_0", "a/small --revision v2"],
        *["b/bert", "b/images", "b/lora", "b/new"],
    ]
    assert f"cpu           {NAME} (not cached)" in shown.stdout
    assert "a/gguf:Q4_0: " in shown.stderr
    assert [(each["kind"], each["engine"], each["drafter"]) for each in listed().values()] == [
        *[("model", "cpu", NAME)] * 2,
        *[("other", None, None), ("incomplete", None, None), ("model", "cpu", "lookup")],
        *[("other", None, None)] * 2,
        *[("adapter", None, None), ("model", "transformers", "lookup")],
    ]
    assert [listed()[name]["bytes"] for name in ("a/big", "a/gguf:F16")] == [
        sum(map(len, big.values())),
        len(gguf),
    ]
    monkeypatch.setattr(drafters, "_WORTH_A_COPY", 0)
    assert (listed()["a/small"]["drafter"], hub.requests) == ("a self-draft", [])
    cache_by_hand(NAME, small)
    assert listed()["a/big"]["drafter_cached"]


def test_an_mtp_layer_is_listed_in_the_file_or_beside_it(hub, tmp_path):
    metadata, tensors = mtp.translated(mtp.DENSE, tmp_path / "source")
    side = mtp.side_file(metadata, tensors)
    rest = {name: each for name, each in tensors.items() if name not in side or "blk" not in name}
    parts = {"a-F32.gguf": rest, "mtp-a-F32.gguf": side, "b-F16.gguf": tensors}
    cache_by_hand(
        "a/q",
        {name: gguf_files.write(tmp_path / "f", metadata, it).read_bytes() for name, it in parts.items()},
    )
    drafts = {name: each["drafter"] for name, each in listed().items()}
    assert drafts == {"a/q:F16": "its MTP layer", "a/q:F32": "a/q:mtp-a-F32.gguf", "a/q:mtp-a-F32.gguf": None}
    assert "drafter or base of a/q:F32" in run("rm", "-y", "q:mtp-a-F32.gguf").stderr


def test_a_repository_that_the_scan_refuses_is_listed_and_removed(hub, target):
    for name in ("a/copied", "a/broken"):
        snapshot = cache_by_hand(name, contents(target))
    (snapshot / "model.safetensors").resolve().unlink()
    (repository_folder("a/copied") / "refs/main").write_text(f"{MAIN}\n")
    assert {name: each["kind"] for name, each in listed().items()} == {
        "a/broken": "other",
        "a/copied": "model",
    }
    assert listed()["a/copied"]["bytes"] > 100_000
    assert "broken symlink" in run("rm", "-y", "broken").stderr
    assert [*listed()] == ["a/copied"]


def test_rm_takes_all_revisions_and_spares_a_copy_with_the_same_commit(hub):
    for name in ("a/m", "b/m", "c/m", "a/m2"):
        cache_by_hand(name, WHOLE)
    before = everything()
    for name in ("a/m", "b/m", "c/m"):
        cache_by_hand(name, {"model.safetensors": b"new"}, TAGGED, "v1")
        assert "2 kB in 2 revisions" in run("rm", name, name, "--yes").stderr
        before = {path: it for path, it in before.items() if repository_folder(name).name not in path.parts}
        assert (everything(), repository_folder(name).exists()) == (before, False)


def test_rm_takes_one_gguf_model_or_the_rest_of_its_repository(hub):
    snapshot = cache_by_hand("a/m", GGUFS | WHOLE | {"copy-F16.gguf": b"81"})
    cache_by_hand("a/m", GGUFS, TAGGED, None)
    (unfinished := repository_folder("a/m") / "blobs/c.incomplete").write_bytes(b"c")
    run("rm", "-y", "m:q8_0")
    assert sorted(path.name for path in everything(snapshot)) == sorted(
        [*WHOLE, "copy-F16.gguf", "m-Q4_0.gguf"]
    )
    assert (b"82" in everything().values(), unfinished.exists()) == (False, True)
    run("rm", "-y", "a/m")
    assert ([*listed()], unfinished.exists()) == (["a/m:F16", "a/m:Q4_0"], False)
    run("rm", "-y", "a/m:F16", "a/m:m-Q4_0.gguf")
    assert everything() == {}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a/whole"], "pass --yes"),
        (["-y", "a/m"], "give a/m:Q4_0 or a/m:Q8_0"),
        (["-y", "a/m:"], "give a/m:Q4_0"),
        (["-y", "a/whole:Q4_0"], "give a/whole"),
        (["-y", "whole"], "give one of a/whole, b/whole"),
        (["-y", "half"], "give one of a/half, b/half"),
        (["-y", "folder"], "is a path here"),
        (["-y", "a/whole", "a/gone"], "a/gone is not in"),
        *[(["-y", name], "is not in") for name in ("", "a", "a/*", "..", "folder", "a--whole", "a/whole/")],
    ],
)
def test_rm_removes_nothing_unless_all_is_clear(hub, words, cause):
    for name, files in {"a/m": GGUFS, "a/whole": WHOLE, "b/whole": WHOLE}.items():
        cache_by_hand(name, files)
    cache_by_hand("a/half", WHOLE)
    cache_by_hand("b/half", {"config.json": b"{}"})
    cache_by_hand("a/folder", WHOLE)
    tiny.save(Path("folder"))
    before = everything()
    with pytest.raises(ForerunError, match=cause):
        run("rm", *words)
    assert everything() == before


def test_rm_follows_no_link_to_the_users_own_files(hub, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "m-Q5_0.gguf").write_bytes(b"5")
    before = everything(mine)
    (cache_by_hand("a/m", GGUFS) / "m-Q5_0.gguf").symlink_to(mine / "m-Q5_0.gguf")
    run("rm", "-y", "a/m:Q5_0")
    (repository_folder("a/m") / "snapshots" / TAGGED).symlink_to(mine)
    with pytest.raises(ForerunError, match=f"leads to {mine}"):
        run("rm", "-y", "a/m:Q5_0")
    run("rm", "-y", "a/m:Q5_0", "a/m:Q4_0", "a/m:Q8_0")
    assert (everything(mine), listed()) == (before, {})


def test_rm_says_when_it_could_not_remove(hub, monkeypatch):
    def refuse(path):
        raise PermissionError

    cache_by_hand("a/m", WHOLE)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        with pytest.raises(ForerunError, match="still there"):
            run("rm", "-y", "a/m")


def test_rm_says_what_else_uses_a_drafter(hub, pair, tmp_path):
    cache_by_hand(NAME, contents(tmp_path / "small"))
    for name in ("a/one", "a/two", "a/three"):
        cache_by_hand(name, contents(tmp_path / "big"))
    assert f"Its drafter {NAME} stays. It is also that of a/three and a/two." in run("rm", "-y", "one").stderr
    assert "drafter or base of a/three, whose" in run("rm", "-y", "tiny", "two").stderr


def test_rm_asks_in_a_terminal_and_notices_a_download_meanwhile(hub):
    cache_by_hand("a/m", {"m-Q4_0.gguf": b"4"})
    for answer, status in (("", 1), ("y", 2), ("yes", 0)):
        with Terminal("rm", "m:Q4_0", env={"HF_HUB_CACHE": constants.HF_HUB_CACHE}) as terminal:
            assert b"a/m:Q4_0: 0 kB" in terminal.until(rb"Remove it\? \[y/N\] ")
            if status == 2:
                cache_by_hand("a/m", {"m-Q8_0.gguf": b"8"})
            terminal.press(f"{answer}\r")
            assert (terminal.process.wait(30), "a/m:Q4_0" in listed()) == (status, bool(status))
    assert [*listed()] == ["a/m:Q8_0"]


@pytest.mark.parametrize("words", ["models", "rm -y m", "pull a/m", "pull a/m:Q4_0", "generate -m m hi"])
def test_a_cache_in_an_unknown_users_home_is_named(hub, monkeypatch, words):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "~no-such-user/hub")
    with pytest.raises(ForerunError, match="~no-such-user/hub is in no user's home"):
        run(*words.split())
