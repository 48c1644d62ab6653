"""Files whose sizes and offsets pass 32 bits. Those that are read are sparse."""

import io
import os

import numpy as np
import pytest
import safetensors
from tensor_files import counting, entry, raw_safetensors

pytestmark = pytest.mark.skipif(
    not os.environ.get("TPIER_TEST_SLOW"), reason="needs 4 GiB of memory and of disk; use --slow"
)

SIZE = (1 << 32) + 4096
MARKS = {0: 1, (1 << 31) - 2: 2, 1 << 31: 3, (1 << 32) - 2: 4, 1 << 32: 5, SIZE - 2: 6}


@pytest.fixture
def tpier(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.PATIENCE_S", 600)
    yield serve("--host-limit", "5G")
    for path in tmp_path.iterdir():
        path.unlink()  # pytest would keep them


def write_marked(path, header, byte_order, tail=b""):
    with open(path, "wb") as file:
        file.write(header)
        for offset, mark in MARKS.items():
            file.seek(len(header) + offset)
            file.write(mark.to_bytes(2, byte_order))
        file.write(tail)


def test_npy_in_big_endian(tpier, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": ">u2", "fortran_order": False, "shape": (SIZE // 2,)}
    )
    write_marked(tmp_path / "in.npy", header.getvalue(), "big")
    tpier.ok("put", "x", "in.npy")
    tpier.ok("get", "x", "-o", "out.npy")

    saved = np.load(tmp_path / "out.npy", mmap_mode="r")
    assert (saved.dtype, saved.shape) == ("<u2", (SIZE // 2,))
    assert {offset: saved[offset // 2] for offset in MARKS} == MARKS
    assert np.count_nonzero(saved) == len(MARKS)


def test_safetensors_with_more_elements_than_32_bits_count(tpier, tmp_path):
    tail = counting(5, dtype="uint8")
    header = {"big": entry("U8", [SIZE], 0, SIZE), "tail": entry("U8", [5], SIZE, SIZE + 5)}
    write_marked(tmp_path / "in", raw_safetensors(header), "little", tail.tobytes())
    tpier.ok("put", "x", "in")
    tpier.ok("get", "x", "-o", "out.safetensors")

    with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as saved:
        assert saved.get_slice("big").get_shape() == [SIZE]
        assert saved.get_tensor("tail").tolist() == tail.tolist()
    data = np.memmap(tmp_path / "out.safetensors", "uint8", "r")[-SIZE - 5 : -5]
    assert {offset: data[offset] for offset in MARKS} == MARKS
    assert np.count_nonzero(data) == len(MARKS)
