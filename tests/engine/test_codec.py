import json
import random
from bisect import bisect_left
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outlast.engine.codec import INLINE_LIMIT, Codec, CorruptHistory
from outlast.local.memory import MemoryCloud

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10)
NOISE = random.Random(0).randbytes(2 * INLINE_LIMIT).hex()


def new_codec():
    cloud = MemoryCloud(None)
    return Codec(cloud, SimpleNamespace(of=lambda owner: bytes(32))), cloud.blobs


def round_trip(value):
    codec, _ = new_codec()
    return codec.decode("run", codec.encode("run", value))


@st.composite
def damages(draw):
    """A function that cuts bytes short, or replaces or inserts a few."""
    at, removed, inserted = draw(st.floats(0, 1)), draw(st.sampled_from([0, 1, 4, 10**9])), draw(st.binary(max_size=4))
    return lambda data: data[: int(at * len(data))] + inserted + data[int(at * len(data)) + removed :]


@seeded
@given(values)
@example({"z\0": "\0", "a": [-0.0, 1.0, 2**80, "\u2028😀"]})
def test_any_json_comes_back_with_its_types_and_its_order(value):
    assert json.dumps(round_trip(value)) == json.dumps(value)


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_a_number_that_json_lacks_comes_back_as_null(number):
    assert round_trip({"n": [float(number)]}) == {"n": [None]}


@seeded
@given(st.text(), st.characters(categories=["Cs"]), st.text())
def test_half_a_surrogate_pair_comes_back_as_a_question_mark(before, half, after):
    assert round_trip({before + half: half + after}) == {before + "?": "?" + after}


def test_a_payload_moves_to_a_blob_just_past_the_limit():
    codec, blobs = new_codec()

    def in_blob(length):
        blobs.clear()
        data = codec.encode("run", NOISE[:length])
        assert codec.decode("run", data) == NOISE[:length]
        assert len(data) <= INLINE_LIMIT
        assert all(len(blob) > INLINE_LIMIT and key.startswith("run/") for key, blob in blobs.items())
        return bool(blobs)

    first = bisect_left(range(len(NOISE)), True, key=in_blob)
    assert {in_blob(length) for length in range(first - 10, first + 10)} == {False, True}


@seeded
@given(values, damages())
def test_a_damaged_payload_is_never_another_value(value, damage):
    codec, _ = new_codec()
    with suppress(CorruptHistory):
        assert codec.decode("run", damage(codec.encode("run", value))) == value


@seeded
@given(damages(), st.booleans())
def test_a_damaged_blob_or_pointer_is_never_another_value(damage, in_pointer):
    codec, blobs = new_codec()
    pointer = codec.encode("run", NOISE[:130_000])
    [key] = blobs
    if in_pointer:
        pointer = damage(pointer)
    else:
        blobs[key] = damage(blobs[key])
    with suppress(CorruptHistory):
        assert codec.decode("run", pointer) == NOISE[:130_000]


def test_a_payload_opens_only_for_its_owner():
    codec, _ = new_codec()
    with pytest.raises(CorruptHistory):
        codec.decode("another", codec.encode("run", "text"))
