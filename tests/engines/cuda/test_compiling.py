"""The kernels, built for real cards with no card at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# What a program may have on sm_86 and sm_89. An A100 (sm_80) allows 163 KB, and an H100 (sm_90) 227.
SHARED_BYTES = 99 * 1024
KERNELS = {"_embed", "_angles", "_combine", "_norm", "_product", "_remember", "_attend", "_merge", "_rank"}


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_launch_compiles_to_one_kernel_that_fits_the_card(capability, dtype):
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), capability, dtype]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines()
    launches = [json.loads(line) for line in lines]
    assert {each["kernel"] for each in launches} == KERNELS
    for each in launches:
        assert each["variants"] == 1, each
        assert each["shared"] <= SHARED_BYTES, each
        assert set(each["atomics"]) <= {"u32", "s32"}, each
        # The reduction of a large angle has a small array. Anything more is registers that spilled.
        assert each["stack"] <= 64, each
        if each["kernel"] in ("_product", "_attend"):
            assert {operands for _, operands in each["products"]} == {dtype.lower()}, each
            assert each["prefetches"] or each["shape"] == "awkward", each
