"""The guard's own rules: what counts as breaking a user, and what is free."""

from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from tests.promises import facts
from tests.promises.signatures import schema_of, signature


def model(**fields):
    return create_model("Model", **fields)


def bounded(**bounds):
    return Annotated[int, Field(**bounds)], 1


def breaks(old, new, *, sent):
    def of(fields):
        schema = schema_of(model(**fields))
        return facts.of_schema("x", schema, schema, sent=sent)

    return facts.breaks(facts.from_text(facts.as_text(of(old))), of(new))


def nested(**fields):
    return (inner := model(**fields)), inner()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ((int, 1), (int, 2), "x a: default was 1, and is now 2"),
        ((int | bool, 0), (int | bool, False), "x a: default was 0, and is now false"),
        ((list, Field(default_factory=list)), (list, Field(default_factory=lambda: [1])), "x a: default was []"),
        ((int, 1), (int, ...), "x a: is now required"),
        ((int | None, 1), (int, 1), "x a: no longer takes null"),
        ((float, 1), (int, 1), "x a: no longer takes number"),
        ((int, 1), bounded(le=5), 'x a: took integer {}, and now only {"maximum": 5}'),
        (bounded(le=5), bounded(le=4), "x a: took integer"),
        (bounded(le=5), bounded(lt=5), "x a: took integer"),
        (bounded(ge=0), bounded(gt=0), "x a: took integer"),
        (bounded(gt=0), bounded(ge=2), "x a: took integer"),
        ((Literal["a", "b"], "a"), (Literal["a"], "a"), "x a: took string"),
        ((str, "a"), (Literal["a"], "a"), "x a: took string"),
        ((str, Field("a", pattern="a+")), (str, Field("a", pattern="a")), "x a: took string"),
        ((list[int | str], []), (list[int], []), "x a []: no longer takes string"),
        (nested(b=(int, 1)), nested(b=(int, 2)), "x a b: default was 1, and is now 2"),
        (nested(b=(int, 1)), nested(), "x a b: is gone"),
        ((model(), ...), (model(b=(int, ...)), ...), "x a b: is new, and required"),
    ],
)
def test_narrowing_what_a_user_may_send_breaks(old, new, said):
    assert any(each.startswith(said) for each in breaks({"a": old}, {"a": new}, sent=True))


class Tree(BaseModel):
    below: list["Tree"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((int, ...), (int, 1)),
        ((int, 1), (float | None, 1.0)),
        (bounded(gt=0, le=5), bounded(ge=0, lt=6)),
        (bounded(ge=0), (int, 1)),
        ((Literal["a"], "a"), (Literal["a", "b"], "a")),
        ((Literal["a"], "a"), (str, "a")),
        ((dict[Literal["a", "b"], int], {}), (dict[Literal["a", "b", "c"], int], {})),
        (nested(b=(int, 1)), nested(b=(int, 1), c=(int, 2))),
        ((str, "a"), (str | Tree, "a")),
    ],
)
def test_widening_what_a_user_may_send_is_free(old, new):
    assert breaks({"a": old}, {"a": new, "more": (model(b=(int, ...)) | None, None)}, sent=True) == []


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (int, int | None, ['x a: gave ["integer"], and now gives ["integer", "null"]']),
        (Literal["a", "b"], Literal["a", "c"], ['x a: no longer gives "b"']),
        (model(b=(model(c=(int, ...)), ...)), model(), ["x a b: is gone"]),
        (int | None, int, []),
        (Literal["a"], Literal["a", "b"], []),
        (model(), model(b=(int, ...)), []),
    ],
)
def test_what_a_user_receives_keeps_its_fields_and_types(old, new, said):
    assert breaks({"a": (old, ...)}, {"a": (new, ...)}, sent=False) == said


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (lambda a, b=1, e=0, *, c=2, d=3, **more: 0, []),
        (lambda a=0, b=1, c=2, **more: 0, []),
        (lambda a, b=1, *, c=2, d, **more: 0, ["f d: is new, and required"]),
        (lambda a, e=0, b=1, *, c=2, **more: 0, ["f b: position was 1, and is now 2"]),
        (lambda a, *, b=1, c=2, **more: 0, ["f b: position was 1, and is now unset"]),
        (lambda a, /, b=1, *, c=2, **more: 0, ["f a: is now positional_only"]),
        (lambda a, b=1, *, c=3, **more: 0, ["f c: default was 2, and is now 3"]),
        (lambda a, b=1, *, c=2: 0, ["f **: is gone"]),
    ],
)
def test_a_call_that_worked_must_mean_the_same(new, said):
    assert facts.breaks(signature("f", lambda a, b=1, *, c=2, **more: 0), signature("f", new)) == said


def test_a_shape_that_recurs_is_written_once_and_read_back_whole():
    found = {"x": {}, "y": {"role": "reader"}} | {f"{x} {a}": {"default": a} for x in "xy" for a in "abcd"}
    text = facts.as_text(found)

    assert text.splitlines()[5:] == ['y {"like": "x", "role": "reader"}']
    assert facts.from_text(text) == found
