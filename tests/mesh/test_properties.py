from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.features.mesh.options import Mandate
from outlast.loop.limits import shares

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
names = st.lists(st.sampled_from("abcd"))
mandates = st.builds(
    Mandate,
    max_depth=st.integers(0, 5),
    max_delegations=st.integers(0, 9),
    peers=names,
    tools=st.none() | names,
    models=st.none() | names,
    read_only=st.booleans(),
    flow_labels=names,
)


def is_within(one, other):
    return other is None or (one is not None and {*one} <= {*other})


@seeded
@given(mandates, st.lists(st.tuples(st.booleans(), mandates), max_size=6))
def test_no_chain_of_delegations_widens_authority(holder, hops):
    for is_inline, own in hops:
        if is_inline:
            child = holder.for_peer("p", own, holder.max_delegations)
        else:
            child = Mandate.model_validate(holder.outbound("p", holder.flow_labels).stored()).received_by("p", own)
        for above in (holder, own):
            assert all(is_within(getattr(child, name), getattr(above, name)) for name in ("peers", "tools"))
            assert child.read_only >= above.read_only
        assert is_within(child.models, holder.models)
        assert is_within(holder.flow_labels, child.flow_labels)
        assert (child.max_depth <= holder.max_depth, child.max_delegations <= holder.max_delegations) == (True, True)
        assert child.chain == (*holder.chain, "p")
        holder = child


@seeded
@given(st.integers(0, 2**31), st.integers(1, 16))
def test_siblings_shares_sum_to_the_remainder(left, siblings):
    split = shares(left, siblings)
    assert (sum(split), len(split), split) == (left, siblings, sorted(split, reverse=True))
    assert split[0] - split[-1] <= 1
