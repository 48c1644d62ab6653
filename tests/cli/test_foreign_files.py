"""Files of other formats are refused with advice, and that advice works."""

import bz2
import io
import lzma
import re
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from tensor_files import counting, npy_bytes

TENSORS = {"w": counting(2, 3), "b": counting(3, dtype="float32")}


def follow_advice(tpier, message, **names):
    """Runs the call that the message gives, in the current directory."""
    eval(re.search(r"safetensors\.\w+\.save_file\(.*'x.safetensors'\)", message)[0], names)
    tpier.ok("put", "x", "x.safetensors")
    assert tpier.get("x") == safetensors.numpy.save(TENSORS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tpier, tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    save("x.npz", **TENSORS)
    assert ".npz" in tpier.fails("put", "x", "-", pipe_in=(tmp_path / "x.npz").read_bytes())
    message = tpier.fails("put", "x", "x.npz")
    follow_advice(tpier, message, numpy=np, safetensors=safetensors, FILE="x.npz")

    assert "unzip -p FILE NAME.npy | tpier put KEY -" in message
    with zipfile.ZipFile("x.npz") as archive:
        tpier.put("x", archive.read("w.npy"))
    assert tpier.get("x") == npy_bytes(TENSORS["w"])


@pytest.mark.parametrize("zipped", [True, False])
def test_pt(tpier, tmp_path, monkeypatch, zipped):
    torch = pytest.importorskip("torch", reason="needs torch; run ./dev test --frameworks")
    import safetensors.torch

    monkeypatch.chdir(tmp_path)
    state = {name: torch.from_numpy(array) for name, array in TENSORS.items()}
    torch.save(state, "x.pt", _use_new_zipfile_serialization=zipped)
    message = tpier.fails("put", "x", "x.pt")
    follow_advice(tpier, message, torch=torch, safetensors=safetensors, FILE="x.pt")


def archive_of(*names):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), "contents")
    return stream.getvalue()


OTHERS = {
    "PyTorch's members": (archive_of("model/data.pkl"), "a PyTorch checkpoint"),
    "other members": (archive_of("notes.txt"), "a zip archive"),
    "no members": (archive_of(), "a zip archive"),
    "cut before the name": (archive_of("x.npy")[:20], "a zip archive"),
    "cut in the name": (archive_of("x.npy")[:32], "a zip archive"),
    "Zstandard": (b"\x28\xb5\x2f\xfd and so on", "zstdcat"),
    "xz": (lzma.compress(b"contents", preset=0), "xzcat"),
    "bzip2": (bz2.compress(b"contents"), "bzcat"),
    "an error page": (b"<!DOCTYPE html><title>404</title>", "failed download"),
    "a login page": (b"<!doctype html><title>Log in</title>", "failed download"),
    "a proxy's page": (b"<html><title>502</title>", "failed download"),
    "a table": (b"1,2\r\n3,4\r\n", "numpy.loadtxt"),
    "text with a brace where a header's is": (b"```json\n{}\n```", "it is text"),
    "GGUF": (b"GGUF\x03\0\0\0 and so on", "GGUF"),
    "HDF5": (b"\x89HDF\r\n\x1a\n and so on", "HDF5"),
}


@pytest.mark.parametrize(("contents", "cause"), OTHERS.values(), ids=OTHERS)
def test_others(offline, contents, cause):
    assert cause in offline.fails("put", "x", "-", "--socket", "nobody", pipe_in=contents)
