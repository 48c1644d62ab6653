"""--device, and the limits of pinned memory and of GPUs."""

import subprocess

import numpy as np
import pytest
from harness import PATIENCE_S, TPIERD
from tensor_files import npy_bytes

ARRAY = np.arange(12, dtype=np.int16).reshape(3, 4)


def devices_of(tpier, key):
    return [tensor["device"] for tensor in tpier.json("show", key)["tensors"]]


def test_put_and_cp_take_pinned(tpier):
    tpier.put("rows", ARRAY, "--device", "pinned")
    tpier.put("columns", np.asfortranarray(ARRAY), "--device", "pinned")
    tpier.ok("cp", "rows", "plain", "--device", "cpu")
    tpier.ok("cp", "plain", "again", "--device", "pinned")
    for key in ("rows", "columns", "plain", "again"):
        assert devices_of(tpier, key) == ["cpu" if key == "plain" else "pinned"]
        assert tpier.get(key) == npy_bytes(ARRAY)
    assert tpier.json("stats")["pinned_bytes_used"] == 3 * 256


def test_the_pinned_limit_is_named(serve):
    tpier = serve("--pinned-limit", "2M")
    contents = npy_bytes(np.zeros(3 << 20, np.uint8))
    assert "--pinned-limit" in tpier.fails("put", "x", "-", "--device", "pinned", pipe_in=contents)
    tpier.put("x", contents)


def test_a_tensor_on_an_unseen_gpu_can_be_listed_printed_and_copied(tpier, gpu):
    tpier.put("x", ARRAY, "--device", gpu)
    printed = tpier.text("get", "x").splitlines()[-1]
    tpier.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert tpier.listed() == ["x"]
    assert tpier.get("x") == npy_bytes(ARRAY)
    assert tpier.text("get", "x").splitlines()[-1] == printed
    tpier.ok("cp", "x", "host", "--device", "cpu")
    tpier.ok("cp", "x", "beside")
    assert devices_of(tpier, "host") + devices_of(tpier, "beside") == ["cpu", "cuda"]
    assert "CUDA_VISIBLE_DEVICES" in tpier.fails("cp", "host", "back", "--device", gpu)


@pytest.mark.parametrize(
    "limit",
    ["0", "=1G", "cuda:=1G", "cuda:1=", "cuda:1=0", "1=1G", "GPU-xy=1G", "GPU-" + "a" * 40 + "=1G"],
)
def test_a_malformed_device_limit_is_wrong_usage(environment, limit):
    command = [TPIERD, "--device-limit", limit]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert result.returncode == 2
    assert "cuda:1=8G" in result.stderr
