"""The values that `get` prints."""

import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save
from tensor_files import counting, entry, random_bits, raw_safetensors


def tokens(text):
    return re.findall(r"[][]|[^][\s]+", text)


def printed_values(tpier, key, *words):
    _heading, body = tpier.text("get", key, *words).split("\n", 1)
    return [token for token in tokens(body) if token not in "[]"]


def test_the_layout(tpier):
    tensors = {
        "cube": counting(2, 2, 3),
        "empty": counting(0, 3),
        "flags": np.array([True, False]),
        "one": np.array(0.1, "float32"),
    }
    tpier.put("model", save(tensors))
    assert tpier.text("get", "model") == (
        "one: float32 ()\n"
        "0.1\n"
        "\n"
        "cube: int32 (2, 2, 3)\n"
        "[[[ 0  1  2]\n"
        "  [ 3  4  5]]\n"
        "\n"
        " [[ 6  7  8]\n"
        "  [ 9 10 11]]]\n"
        "\n"
        "empty: int32 (0, 3)\n"
        "[]\n"
        "\n"
        "flags: bool (2,)\n"
        "[ True False]\n"
    )


@pytest.mark.parametrize("shape", [(1000,), (1001,), (40, 50), (5, 1, 300), (7, 8, 9, 10)], ids=str)
def test_large_tensors_are_summarised_as_numpy_does(tpier, device, shape):
    array = counting(*shape)
    tpier.put("x", array, "--device", device)
    heading, body = tpier.text("get", "x", "--slice", "::-1").split("\n", 1)
    assert heading == f"int32 {shape}"
    assert tokens(body) == tokens(str(array[::-1]))
    assert max(map(len, body.splitlines())) <= 80


def test_many_short_axes_are_summarised_too(tpier, device):
    tpier.put("x", counting(*[2] * 16, *[1] * 16), "--device", device)
    assert printed_values(tpier, "x") == [*map(str, range(1024)), *["..."] * 6]


def test_only_what_is_shown_leaves_the_gpu(tpier, gpu):
    tpier.put("x", counting(300, 400), "--device", gpu)
    before = tpier.json("stats")["bytes_copied"]
    tpier.ok("get", "x")
    assert tpier.json("stats")["bytes_copied"] - before == 6 * 6 * 4


def test_integers_print_exactly(tpier):
    for dtype in ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]:
        limits = [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max]
        tpier.put("x", np.array(limits, dtype))
        assert printed_values(tpier, "x") == list(map(str, limits))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]
)
def test_floats_print_enough_digits_to_be_read_back(tpier, dtype):
    specials = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-7, 1e-40]).astype(dtype)
    array = np.concatenate([specials, random_bits(np.random.default_rng(4), (900,), dtype)])
    tpier.put("x", array if dtype == "complex128" else save({"": array}))
    parse = complex if array.dtype.kind == "c" else float
    read_back = np.array([parse(value) for value in printed_values(tpier, "x")]).astype(dtype)
    np.testing.assert_array_equal(read_back.astype(parse), array.astype(parse))


@pytest.mark.parametrize(
    ("code", "dtype", "bits"),
    [
        ("F8_E4M3", ml_dtypes.float8_e4m3fn, 8),
        ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz, 8),
        ("F8_E5M2", ml_dtypes.float8_e5m2, 8),
        ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz, 8),
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu, 8),
        ("F6_E2M3", ml_dtypes.float6_e2m3fn, 6),
        ("F6_E3M2", ml_dtypes.float6_e3m2fn, 6),
        ("F4", ml_dtypes.float4_e2m1fn, 4),
    ],
)
def test_every_value_of_a_narrow_float(tpier, device, code, dtype, bits):
    count = 1 << bits
    data = sum(i << i * bits for i in range(count)).to_bytes(count * bits // 8, "little")
    contents = raw_safetensors({"": entry(code, [count], 0, len(data))}, data)
    tpier.put("x", contents, "--device", device)
    expected = [f"{float(value):g}" for value in counting(count, dtype="uint8").view(dtype)]
    assert printed_values(tpier, "x") == expected
    if bits == 4:
        assert printed_values(tpier, "x", "--slice", "1::-1") == expected[2:4] + expected[:2]
