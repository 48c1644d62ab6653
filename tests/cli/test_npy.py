"""Reading and writing .npy, against NumPy."""

import io
import pickle
import struct

import numpy as np
import pytest
from tensor_files import (
    NUMPY_DTYPES,
    counting,
    load_npy,
    npy_bytes,
    npy_header,
    packed_npy,
    random_bits,
    raw_npy,
)

SIX = counting(6).tobytes()


def test_every_dtype_comes_back_byte_for_byte(tpier, device):
    rng = np.random.default_rng(1)
    for dtype in NUMPY_DTYPES:
        original = npy_bytes(random_bits(rng, (3, 5), dtype))
        tpier.put("x", original, "--device", device)
        assert tpier.get("x") == original, dtype


def test_big_endian_gives_the_values_numpy_reads(tpier):
    rng = np.random.default_rng(2)
    for dtype in NUMPY_DTYPES:
        array = random_bits(rng, (7,), dtype)
        tpier.put("x", array.byteswap().view(array.dtype.newbyteorder(">")))
        assert tpier.get("x") == npy_bytes(array), dtype


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1,) * 32, (1 << 20,)], ids=str)
def test_odd_shapes(tpier, device, shape):
    tpier.put("x", counting(*shape), "--device", device)
    assert tpier.get("x") == npy_bytes(counting(*shape))


def test_header_padding_matches_numpy_round_an_alignment_boundary(tpier):
    # These headers grow a byte at a time through 128 bytes, where NumPy pads by a whole 64.
    lengths = set()
    for digits in range(12):
        for first in [0, 123456]:
            original = npy_bytes(np.empty((first, 10**digits, *[0] * 10), "uint8"))
            tpier.put("x", original)
            assert tpier.get("x") == original
            lengths.add(len(original))
    assert lengths == {128, 192}


def test_fortran_order(tpier, device):
    payload = struct.pack("<6i", 0, 3, 1, 4, 2, 5)
    tpier.put("x", raw_npy(npy_header("'<i4'", "True", "(2, 3)"), payload), "--device", device)
    assert load_npy(tpier.get("x")).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_fortran_order_is_kept_as_strides(tpier):
    array = np.asfortranarray(counting(2, 3, 4, dtype=">f8"))
    tpier.put("x", array)
    assert tpier.json("show", "x")["tensors"][0]["strides"] == [1, 2, 6]
    assert tpier.json("stats")["copies"] == 0
    assert tpier.get("x") == packed_npy(array)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_version(tpier, version):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, counting(2, 3), version=(version, 0))
    tpier.put("x", stream.getvalue())
    assert tpier.get("x") == npy_bytes(counting(2, 3))


@pytest.mark.filterwarnings("ignore:.*Python 2")
@pytest.mark.parametrize(
    "header",
    [
        pytest.param(npy_header(shape="(6,)").strip().ljust(501) + "\n", id="502 bytes"),
        '{"shape":(2,3),"fortran_order":False,"descr":"<i4"}',
        "{ 'descr' : '<i4' ,\n 'fortran_order' : True , 'shape' : ( 3 , 2 , ) , }",
        npy_header("u'<i4'", shape="(2L, 3L)"),
        npy_header("'|u1'", shape="(24,)"),
        npy_header("'<u1'", shape="(24,)"),
        npy_header("'=i4'", shape="(6,)"),
        npy_header("'i4'", shape="(6,)"),
        npy_header("'int32'", shape="(6,)"),
        npy_header("'>h'", shape="(12,)"),
    ],
)
def test_headers_that_numpy_reads(tpier, header):
    contents = raw_npy(header, SIX)
    tpier.put("x", contents)
    assert tpier.get("x") == packed_npy(load_npy(contents))


def test_every_name_and_letter_of_a_dtype(tpier):
    for spelling in [*np.sctypeDict, *np.typecodes["All"], ">l", ">L", ">D"]:
        if spelling != "a" and np.dtype(spelling).name in NUMPY_DTYPES:  # "a" is deprecated
            data = bytes(range(np.dtype(spelling).itemsize))
            contents = raw_npy(npy_header(repr(spelling), shape="()"), data)
            tpier.put("x", contents)
            assert tpier.get("x") == packed_npy(load_npy(contents)), spelling


@pytest.mark.parametrize("seed", range(3))
def test_random_arrays_as_numpy_writes_them(tpier, seed):
    rng = np.random.default_rng(seed)
    for dtype in NUMPY_DTYPES:
        shape = rng.integers(0, 5, rng.integers(0, 5)).tolist()
        array = random_bits(rng, shape, np.dtype(dtype).newbyteorder(rng.choice(["<", ">"])))
        array = array.T if rng.integers(2) else array
        stream = io.BytesIO()
        np.lib.format.write_array(stream, array, version=(int(rng.integers(1, 4)), 0))
        tpier.put("x", stream.getvalue())
        assert tpier.get("x") == packed_npy(array), (array.dtype, shape)


@pytest.mark.parametrize("shape", [(1 << 56, 0), (0, 1 << 56), (1 << 28, 0, 1 << 28)], ids=str)
def test_an_empty_array_may_have_vast_extents(tpier, shape):
    original = npy_bytes(np.empty(shape, "uint8"))
    tpier.put("x", original)
    assert tpier.get("x") == original


def test_a_second_array_is_ignored_with_a_warning(tpier):
    result = tpier.run("put", "x", "-", pipe_in=npy_bytes(counting(2)) + npy_bytes(counting(3)))
    assert result.returncode == 0
    assert "warning: ignoring what follows the first array" in result.stderr
    assert tpier.get("x") == npy_bytes(counting(2))


REFUSED = {
    "empty": (b"", "it is empty"),
    "text": (b"1, 2, 3, 4, 5, 6\n", "neither a .npy nor a .safetensors"),
    "three bytes": (b"abc", "neither a .npy nor a .safetensors"),
    "pickle": (pickle.dumps(counting(3)), "pickle"),
    "short pickle": (pickle.dumps(1), "pickle"),
    "gzip": (b"\x1f\x8b\x08\x08 and so on", "gzip"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "only the magic": (b"\x93NUMPY", "header runs past the end"),
    "no length": (b"\x93NUMPY\x01\x00\x76", "header runs past the end"),
    "long header": (b"\x93NUMPY\x01\x00\xff\xff{}", "header runs past the end"),
    "4 GiB header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}", "header runs past the end"),
    "2 MiB header": (raw_npy(" " * (2 << 20), version=2), "passes the limit of 1048576"),
    "version 4": (raw_npy(npy_header(), SIX, version=4), "version 4.0"),
    "objects": (npy_bytes(np.array([{}, 1], dtype=object)), "object array"),
    "records": (npy_bytes(np.zeros(2, "i4,f4")), "record array"),
    "strings": (npy_bytes(np.array(["a"])), "strings"),
    "dates": (npy_bytes(np.zeros(2, "M8[s]")), "dates"),
    "void": (npy_bytes(np.zeros(2, "V2")), "bfloat16"),
    "long double": (raw_npy(npy_header("'<f16'"), bytes(32)), "dtype '<f16'"),
    "short data": (npy_bytes(counting(6))[:-1], "takes 24 bytes, and only 23"),
    "a terabyte": (raw_npy(npy_header(shape=f"({1 << 38},)")), "data runs past the end"),
    "overflow": (raw_npy(npy_header(shape=f"({1 << 32}, {1 << 32})")), "overflows"),
    "enormous extent": (raw_npy(npy_header(shape=f"({10**30},)")), "overflows"),
    "negative extent": (raw_npy(npy_header(shape="(-1,)"), SIX), "negative extent"),
    "33 dimensions": (raw_npy(npy_header(shape=str((1,) * 33)), SIX), "limit of 32"),
    "fractional extent": (raw_npy(npy_header(shape="(2.5,)"), SIX), "expected ')'"),
    "order": (raw_npy(npy_header(fortran_order="0"), SIX), "True or False"),
    "missing key": (raw_npy("{'descr': '<i4', 'shape': ()}", SIX), "lacks 'fortran_order'"),
    "unknown key": (raw_npy("{'x': 1}"), "unknown key 'x'"),
    "repeated key": (raw_npy("{'shape': (), 'shape': ()}"), "'shape' twice"),
    "open string": (raw_npy("{'descr"), "header is damaged"),
    "long string": (raw_npy(npy_header(repr("i" * 32))), "header is damaged"),
    "NUL": (raw_npy(npy_header() + "\0", SIX), "NUL"),
    "more than padding": (raw_npy(npy_header() + "x", SIX), "only padding"),
}


@pytest.mark.parametrize(("contents", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_before_a_daemon_is_needed(offline, tmp_path, contents, cause):
    (tmp_path / "bad.npy").write_bytes(contents)
    message = offline.fails("put", "x", "bad.npy", "--socket", "nobody")
    assert "'bad.npy'" in message
    assert cause in message


def test_every_truncation_through_a_pipe_is_refused(tpier):
    contents = raw_npy(npy_header(), SIX[:8])
    for length in [*range(0, len(contents), 5), len(contents) - 1]:
        assert "standard input" in tpier.fails("put", "x", "-", pipe_in=contents[:length])
    assert tpier.listed() == []
