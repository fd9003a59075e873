import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import tiny

import forerun
from forerun.errors import ForerunError
from forerun.models.weights import read_tensors

ONES = np.ones(3, np.float32)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def refusal(folder):
    with pytest.raises(ForerunError) as caught:
        read_tensors(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("dtype", "label"), [(ml_dtypes.bfloat16, "BF16"), (np.float16, "F16"), (np.float32, "F32")]
)
def test_tensors_of_any_shape_read_back_bit_for_bit(tmp_path, dtype, label):
    rng = np.random.default_rng(0)
    shapes = {"matrix": (67, 131), "vector": (5,), "scalar": (), "empty": (0, 4), "cube": (2, 3, 7)}
    arrays = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    save_file(arrays, tmp_path / "model.safetensors", metadata={"format": "pt"})
    tensors = read_tensors(tmp_path)
    assert tensors.keys() == arrays.keys()
    for name, saved in arrays.items():
        tensor, array = tensors[name], tensors[name].read()
        assert (tensor.name, tensor.shape, tensor.nbytes) == (name, saved.shape, saved.nbytes)
        assert tensor.dtype == label
        stored = np.uint16 if label == "BF16" else dtype
        assert (type(array), array.dtype, array.shape) == (np.ndarray, stored, saved.shape)
        assert array.tobytes() == saved.tobytes()
        assert not array.flags.writeable


def test_a_tensor_at_an_odd_offset_reads_right(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}).encode().ljust(101)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + ONES.tobytes())
    assert read_tensors(tmp_path)["w"].read().tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_model_whose_header_is_not_padded_gives_the_same_reply(tmp_path, dtype):
    def reply():
        return tiny.exact(forerun.load(tmp_path, threads=1).generate("a", max_tokens=4, logprobs=True))

    path, expected = tiny.save(tmp_path, dtype=dtype) / "model.safetensors", reply()
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert reply() == expected


@linux_only
def test_a_tensor_alone_is_mapped_until_its_last_view_is_dropped(tmp_path):
    def mapped_bytes():
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
        spans = [line.split()[0].split("-") for line in lines]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    save_file({name: np.ones(2**18, np.float32) for name in "abc"}, tmp_path / "model.safetensors")
    tensors = read_tensors(tmp_path)
    assert mapped_bytes() == 0
    view = tensors["b"].read()[-4:]
    assert 2**20 <= mapped_bytes() <= 2**20 + 2**17
    assert view.sum() == 4
    del view
    assert mapped_bytes() == 0


@linux_only
def test_reading_every_tensor_keeps_peak_memory_near_one(tmp_path):
    save_file(dict.fromkeys("abcdefghijklmnop", np.ones(2**20, np.float32)), tmp_path / "model.safetensors")
    script = """
import re, sys
from pathlib import Path
from forerun.models.weights import read_tensors
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
before = peak()
assert all(tensor.read().sum() == 2**20 for tensor in read_tensors(Path(sys.argv[1])).values())
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path])) < 3 * 4 * 2**20


def test_another_dtype_is_listed_but_refused_when_read(tmp_path):
    save_file({"positions": np.arange(3, dtype=np.int64)}, tmp_path / "model.safetensors")
    tensor = read_tensors(tmp_path)["positions"]
    assert (tensor.dtype, tensor.nbytes) == ("I64", 24)
    with pytest.raises(ForerunError, match=r"positions .* is I64"):
        tensor.read()


def test_a_file_cut_after_listing_is_refused_when_read(tmp_path):
    save_file({"w": ONES}, tmp_path / "model.safetensors")
    tensor = read_tensors(tmp_path)["w"]
    tensor.file.write_bytes(tensor.file.read_bytes()[:-1])
    with pytest.raises(ForerunError, match="Cannot map w"):
        tensor.read()


def test_each_tensor_comes_from_the_shard_that_the_index_names(tmp_path):
    save_file({"a": ONES, "b": 9 * ONES}, tmp_path / "1.safetensors")
    save_file({"a": 9 * ONES, "b": 2 * ONES}, tmp_path / "2.safetensors")
    write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    assert {name: tensor.read()[0] for name, tensor in read_tensors(tmp_path).items()} == {"a": 1, "b": 2}


def test_an_index_may_have_a_bom_and_crlf(tmp_path):
    save_file({"a": ONES}, tmp_path / "1.safetensors")
    text = '\ufeff{\r\n"weight_map": {"a": "1.safetensors"}\r\n}'
    (tmp_path / "model.safetensors.index.json").write_bytes(text.encode())
    assert list(read_tensors(tmp_path)) == ["a"]


def test_a_shard_may_be_a_link_out_of_the_folder(tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    save_file({"a": ONES}, tmp_path / "blob")
    (folder / "1.safetensors").symlink_to("../blob")
    write_index(folder, {"a": "1.safetensors"})
    assert read_tensors(folder)["a"].read().tolist() == [1, 1, 1]


def test_the_single_file_wins_over_an_index(tmp_path):
    save_file({"a": ONES}, tmp_path / "model.safetensors")
    write_index(tmp_path, {"b": "gone.safetensors"})
    assert list(read_tensors(tmp_path)) == ["a"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("README.md", "has no weights"),
        ("pytorch_model.bin", "only .bin weights"),
        ("adapter_model.safetensors", "neither model.safetensors nor model.safetensors.index.json"),
    ],
)
def test_a_folder_without_weights_is_told_what_it_has(tmp_path, file, cause):
    (tmp_path / file).touch()
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 20, -12, -1])
def test_a_cut_off_file_is_refused(tmp_path, kept):
    path = tmp_path / "model.safetensors"
    save_file({"w": ONES}, path)
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is cut off" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0\xff\xfe", "not a safetensors file"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert cause in refusal(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    write_index(tmp_path, {"a": "2.safetensors"})
    assert "2.safetensors is missing" in refusal(tmp_path)


def test_a_tensor_that_its_shard_lacks_is_named(tmp_path):
    save_file({"a": ONES}, tmp_path / "1.safetensors")
    write_index(tmp_path, {"a": "1.safetensors", "b": "1.safetensors"})
    assert "1.safetensors lacks the tensor 'b'" in refusal(tmp_path)


@pytest.mark.parametrize(
    "text", ["", "{", "[]", "{}", '{"weight_map": {}}', '{"weight_map": ["a"]}', '{"weight_map": {"a": 1}}']
)
def test_a_malformed_index_is_named(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    assert str(tmp_path / "model.safetensors.index.json") in refusal(tmp_path)


@pytest.mark.parametrize("shard", ["../w", "sub/../../w", "..\\w", "{outside}/w", "C:w", "w\0"])
def test_an_index_may_not_point_outside_its_folder(tmp_path, shard):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"a": ONES}, tmp_path / "w")
    write_index(folder, {"a": shard.format(outside=tmp_path)})
    assert "not inside its folder" in refusal(folder)
