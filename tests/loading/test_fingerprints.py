"""A loaded model's fingerprint changes with all that decides its bits, and with nothing else."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import dflash, fp8, gguf_files, tiny

import forerun
from forerun import numerics
from forerun.cli.flags import TerminalModelFlags
from forerun.loading import fingerprints, graph_model
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.models import weights
from forerun.models.digest import digest_bytes
from forerun.models.weights import read_tensors

WIDTH = {"hidden_size": 72}


def pair(model, **options):
    return forerun.load(model, **{"draft": "lookup", "threads": 1} | options)._frontend.pair


def fingerprint(model, **options):
    return pair(model, **options).target.fingerprint


def flip_a_bit(tensor):
    """In place, as a copy that keeps the file's times would."""
    before = tensor.file.stat()
    np.memmap(tensor.file, np.uint8, "r+")[tensor.offset + tensor.nbytes // 8 * 4] ^= 1
    os.utime(tensor.file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """transformers wants a width that the heads divide."""
    return tiny.save(tmp_path_factory.mktemp("target"), **WIDTH)


@pytest.fixture(scope="module")
def usual(target):
    return fingerprint(target)


@pytest.fixture
def copy(target, tmp_path):
    return shutil.copytree(target, tmp_path / "copy")


def test_the_folder_the_shards_the_cpu_and_the_drafter_change_nothing(usual, tmp_path, isa):
    assert re.fullmatch("[0-9a-f]{64}", usual)
    assert fingerprint(tiny.save(tmp_path, shards=3, **WIDTH), threads=2, draft="quantized") == usual


def test_one_bit_of_any_tensor_counts(usual, copy):
    seen = {usual}
    for tensor in (tensors := read_tensors(copy).values()):
        flip_a_bit(tensor)
        seen.add(fingerprint(copy))
    assert len(seen) == len(tensors) + 1


def test_each_chunk_of_a_large_tensor_counts_in_its_place():
    data = np.zeros(5 * 2**20 + 1, np.uint8)
    seen = {digest_bytes(data)}
    for place in (places := [0, 2**21 - 1, 2**21, 2**22 - 1, 2**22, len(data) - 1]):
        data[place] = 1
        seen.add(digest_bytes(data))
        data[place] = 0
    assert len(seen) == len(places) + 1


def test_the_config_the_load_options_and_the_engine_count(usual, target, copy):
    tiny.change_config(copy, rope_theta=501.0)
    options = {"quantize": "int8"}, {"quantize": "int4"}, {"context_length": 99}, {"engine": "transformers"}
    seen = {usual, fingerprint(copy), *(fingerprint(target, **each) for each in options)}
    assert len(seen) == len(options) + 2


def test_it_describes_the_weights_that_were_loaded(usual, copy):
    loaded = pair(copy)
    tiny.save(copy, seed=1, **WIDTH)
    assert loaded.target.fingerprint == usual != fingerprint(copy)


def for_a_terminal(folder, **options):
    return load_pairs(TerminalModelFlags(str(folder), threads=1, **options), ["lookup"], Progress())[0]


def test_a_terminal_s_load_takes_checksums_only_for_the_disk_or_when_asked(
    usual, copy, tmp_path, monkeypatch
):
    taken = []
    monkeypatch.setattr(weights, "digest_bytes", lambda data: taken.append(len(data)) or digest_bytes(data))
    loaded, late = for_a_terminal(copy), for_a_terminal(copy)
    assert not taken
    on_disk = for_a_terminal(copy, kv_cache_dir=tmp_path / "kv")
    assert len(taken) == len(read_tensors(copy))
    assert loaded.target.fingerprint == usual
    tiny.save(copy, seed=1, **WIDTH)
    assert on_disk.target.fingerprint == usual
    with pytest.raises(forerun.ForerunError, match="changed while it was read"):
        _ = late.target.fingerprint


@pytest.mark.parametrize("load", [pair, for_a_terminal])
def test_a_file_that_changes_during_the_load_is_refused(copy, monkeypatch, load):
    def start_and_change(*given, start=graph_model.CpuEngine):
        engine = start(*given)
        tiny.save(copy, seed=1, **WIDTH)
        return engine

    monkeypatch.setattr(graph_model, "CpuEngine", start_and_change)
    with pytest.raises(forerun.ForerunError, match=r"model\.safetensors changed while it was read"):
        load(copy)


def test_a_part_that_is_not_loaded_does_not_count(usual, tmp_path):
    folder = tiny.save(
        tmp_path, edit=lambda tensors: tensors.update({"mtp.other.weight": np.ones(3)}), **WIDTH
    )
    assert fingerprint(folder) == usual


def test_a_gguf_file_s_weights_and_metadata_count_and_its_name_does_not(target, tmp_path):
    def of(name, **changes):
        return fingerprint(gguf_files.save(tmp_path / f"{name}.gguf", target, **changes))

    def edit(tensors):
        tensors["blk.1.attn_q.weight"] = -tensors["blk.1.attn_q.weight"]

    assert of("a") == of("b")
    assert len({of("a"), of("c", edit=edit), of("d", metadata={"llama.rope.freq_base": 7.0})}) == 3


def test_on_the_transformers_engine_the_weights_count_and_the_folder_does_not(target, copy):
    before = fingerprint(target, engine="transformers")
    assert fingerprint(copy, engine="transformers") == before
    flip_a_bit(read_tensors(copy)["model.norm.weight"])
    assert fingerprint(copy, engine="transformers") != before


def test_any_change_of_forerun_s_code_counts(usual, target, tmp_path, monkeypatch):
    package = tmp_path / "forerun"
    shutil.copytree(Path(forerun.__file__).parent, package, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    monkeypatch.setattr(fingerprints, "__file__", package / "loading/fingerprints.py")
    monkeypatch.setattr(graph_model, "release_digest", fingerprints.release_digest.__wrapped__)
    assert fingerprint(target) == usual
    (package / "models/families/llama.py").write_text("")
    edited = fingerprint(target)
    monkeypatch.setattr(numerics, "NATIVE_SOURCES", "other kernels")
    assert len({usual, edited, fingerprint(target)}) == 3


def test_the_build_records_its_sources():
    assert re.fullmatch("[0-9a-f]{64}", numerics.NATIVE_SOURCES)


def test_each_drafter_has_a_fingerprint_of_its_own(target, copy, tmp_path):
    def of(draft):
        return pair(target, draft=draft).draft.fingerprint

    head = shutil.copytree(dflash.random_head("dspark", target), tmp_path / "head")
    (text := tmp_path / "text").write_text("Some text.")
    seen = [of(each) for each in ("lookup", "quantized", copy, head, f"unigram:{text}", f"bigram:{text}")]
    assert {of(target), of(dflash.random_head("dspark", target))} <= set(seen)

    tiny.save_tokenizer(copy, reverse=True)
    seen.append(of(copy))
    tiny.change_config(head, rms_norm_eps=1e-4)
    seen.append(of(head))
    for tensor in read_tensors(head).values():
        if len(tensor.shape) == 1 and "layers" not in tensor.name:
            flip_a_bit(tensor)
            seen.append(of(head))
    assert len(set(seen)) == len(seen) > 8


def test_a_scale_of_fp8_weights_counts(tmp_path):
    def change(tensors):
        tensors["model.layers.1.mlp.up_proj.weight_scale_inv"] *= 2

    source = tiny.save(tmp_path / "source")
    first, same = (fingerprint(fp8.save(source, tmp_path / name)[0]) for name in "ab")
    assert first == same != fingerprint(fp8.save(source, tmp_path, edit=change)[0])
