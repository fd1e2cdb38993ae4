import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from substrax_eqx.optim import (
    PARAMETERS,
    OfType,
    ParamGroup,
    PathContains,
    Where,
    group_masks,
    mask_from_filter,
    weight_decay_mask,
)
from tests.optim.helpers import ALL, ENCODER, HEAD, WEIGHTS, arrays, config, named, net, taken

NOTHING = jax.tree.map(lambda _: False, net())
CASES = {
    "true": (True, ALL),
    "leaf predicate": (lambda leaf: leaf.ndim == 2, WEIGHTS),
    "path predicate": (lambda path, leaf: path == ("head", "bias"), {"head.bias"}),
    "defaulted parameter": (lambda leaf, rank=2: leaf.ndim == rank, WEIGHTS),
    "callable tree": (eqx.tree_at(lambda m: m.head.bias, NOTHING, True), {"head.bias"}),
    "prefix": (eqx.tree_at(lambda m: m.head, NOTHING, np.True_), HEAD),
    "filter in a tree": (eqx.tree_at(lambda m: m.head, NOTHING, PARAMETERS), HEAD),
    "path": (PathContains("encoder"), ENCODER),
    "where": (Where(lambda m: m.head), HEAD),
    "where, several": (Where(lambda m: [m.head, m.norm.weight]), HEAD | {"norm.weight"}),
    "type": (OfType(eqx.nn.LayerNorm), {"norm.weight"}),
    "types": (OfType(eqx.nn.LayerNorm, eqx.nn.Linear), ALL),
    "and": (OfType(eqx.nn.Linear) & PathContains("weight"), WEIGHTS),
    "or": (PathContains("head") | PathContains("encoder"), HEAD | ENCODER),
    "not": (~PathContains("head"), ALL - HEAD),
    "predicate on the left": ((lambda x: x.ndim == 1) & PathContains("head"), {"head.bias"}),
}


@pytest.mark.parametrize(("chosen", "expected"), CASES.values(), ids=CASES)
def test_a_filter_means_the_same_everywhere(chosen, expected):
    model = net()
    assert taken(mask_from_filter(arrays(model), chosen)) == expected
    assert taken(weight_decay_mask(model, config(wrt=chosen))) == expected
    assert taken(weight_decay_mask(model, config(weight_decay_filter=chosen))) == expected
    assert taken(group_masks(model, config(), {"g": ParamGroup(chosen)})["g"]) == expected


def test_a_path_is_plain_names_and_indices_and_matches_whole():
    tree = {"encoder": [1.0, 2.0], "encoder_2": 3.0}
    paths = []
    mask_from_filter(tree, lambda path, leaf: paths.append(path))
    assert paths == [("encoder", 0), ("encoder", 1), ("encoder_2",)]
    assert taken(mask_from_filter(tree, PathContains("encoder"))) == {"encoder.0", "encoder.1"}
    assert taken(mask_from_filter(tree, PathContains(1))) == {"encoder.1"}


def test_a_mask_holds_python_bools_and_may_be_all_false():
    mask = named(mask_from_filter(arrays(net()), PathContains("enc")))
    assert mask.keys() == ALL
    assert all(flag is False for flag in mask.values())


def test_where_tells_apart_two_paths_to_one_array():
    shared = jnp.ones(2)
    assert taken(mask_from_filter({"a": shared, "b": shared}, Where(lambda m: m["b"]))) == {"b"}


def test_integers_and_layer_state_are_never_parameters():
    norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
    model = {"norm": norm, "state": eqx.nn.State(norm), "ids": np.arange(3), "rate": 0.5}
    assert len(jax.tree.leaves(arrays(norm))) > 2
    assert taken(mask_from_filter(model, PARAMETERS)) == {"norm.weight", "norm.bias"}
    assert taken(weight_decay_mask(model, config(wrt=True))) == {"norm.weight", "norm.bias"}


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ("head", TypeError, "PathContains"),
        (["head"], TypeError, "PathContains"),
        (eqx.nn.Linear, TypeError, r"OfType\(Linear\)"),
        (3, TypeError, "bools and predicates"),
        ([PARAMETERS, PARAMETERS], ValueError, "structure"),
        (PathContains("decoder"), ValueError, "selects no floating-point array"),
    ],
)
def test_a_bad_filter_is_refused(chosen, error, message):
    with pytest.raises(error, match=message):
        weight_decay_mask(net(), config(wrt=chosen))


def test_a_string_is_not_an_operand():
    with pytest.raises(TypeError, match="PathContains"):
        PARAMETERS & "head"
