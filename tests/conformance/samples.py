"""Small cases, limits and fuzzing strategies that the tests of the interfaces share."""

from hypothesis import strategies as st

from refnn.conformance import TARGETS
from refnn.conformance.cases.limits import Limits, check_limits
from refnn.conformance.cases.plan import plan
from refnn.conformance.cases.recipe import parse_recipe

ENCODER = "batch=2,length=4,nhead=2,head_dim=3,dim_feedforward=5"
DENSE = "leading_axes=1,points=2,parities=2,max_degree=2,in_features=3,features=4"
SMALL_LIMITS = {
    **{name: {"max": 4} for name in ("batch", "length", "nhead", "points", "features")},
    **{name: {"max": 6} for name in ("head_dim", "dim_feedforward", "in_features")},
    "max_degree": [0, 1, 2],
}

LIMIT_KEYS = sorted({"dtype", *TARGETS, *(key for t in TARGETS.values() for key in t.limit_keys)})
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.integers()
    | st.floats()
    | st.sampled_from(["relu", "float32", "none", "bool", "highest"])
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["min", "max", "step", "other"]), inner)
    ),
    max_leaves=4,
)


def encoder_case(axes=""):
    return parse_recipe(TARGETS["encoder"], f"{ENCODER},{axes}").build()


def dense_case(axes=""):
    return parse_recipe(TARGETS["dense"], f"{DENSE},{axes}").build()


def limits_of(target, given=None):
    return Limits(TARGETS[target], check_limits(given, TARGETS))


def planned(target, dtype="float32", limits=None, seed=0, effort=1.0):
    return plan.__wrapped__(limits_of(target, limits), dtype, seed, effort).recipes
