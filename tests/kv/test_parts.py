"""Head maps for each leaf, and links that cover a range of layers."""

import jax
import numpy as np
import pytest
from helpers import mesh_of
from kv.rig import DIMS, Side, checked

import jax_ext as jx
from jax_ext import Status

STACKED = (("layer page token head dim", np.int16), ("page head layer token", np.int8))


def test_a_hybrid_model_has_a_head_map_for_each_leaf():
    leaves = (DIMS, np.int16), (DIMS, np.int16), ("page head dim", np.int32), ("page dim", np.int8)
    source = Side(2, leaves=leaves, heads=([0, 0], [1, 0], [0, 1, 2, -1], None))
    target = Side(1, 2, leaves=leaves, heads=([0], None, [2, 1, 0], None), seed=1, head=2)
    with checked(source, target, capacity=2) as rig:
        assert rig.send([3, 1], 1) == rig.recv([0, 5], 1) == Status.OK


@pytest.mark.parametrize("mode", ["put", "get"])
def test_pipeline_stages_fill_one_cache(mode):
    target = Side(2, 2, leaves=STACKED, layer=5, token=2, seed=9)
    for layers, part in (2, slice(2)), (3, slice(-3, None)):
        stage = Side(1, leaves=STACKED, layer=layers, seed=layers)
        options = {"dims": target.dims, "part": {"layer": part}}
        target.layout = jx.KVLayout(target.cache, target.mesh, "tp", **options)
        target.part = options["part"]
        target.load(target.twin.arrays)
        with checked(stage, target, capacity=1, mode=mode) as rig:
            assert rig.send([6], 1) == rig.recv([4, 1], 1) == Status.OK
            assert rig.link.stats().bytes_sent == layers * 4 * 4 * (8 * 2 + 1)


def test_a_part_may_start_inside_a_word():
    sides = [Side(1, seed=at, dim=32, part={"dim": slice(at, at + 16)}) for at in (3, 16)]
    with checked(*sides, capacity=1) as rig:
        assert rig.send([6], 1) == rig.recv([4], 1) == Status.OK


def layout_of(**options):
    cache = {"k": (3, 8, 4, 2, 8), "state": (8, 3, 5)}
    cache = {name: jax.ShapeDtypeStruct(shape, np.int8) for name, shape in cache.items()}
    dims = {"k": "layer page token head dim", "state": "page layer width"}
    return jx.KVLayout(cache, mesh_of(1), "tp", dims=dims, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"part": slice(2)}, "must map axes to slices"),
        ({"part": {"layer": 1}}, "must map axes to slices"),
        ({"part": {"layer": slice(0, 3, 2)}}, "a step of 2"),
        ({"part": {"layer": slice(3, 5)}}, r"empty on axis 'layer' of cache\['k'\], of length 3"),
        ({"part": {"dim": slice(4)}}, r"'dim', which cache\['state'\] lacks"),
        *(({"part": {a: slice(1)}}, f"names '{a}': choose") for a in ("page", "token", "head")),
        ({"heads": {"k": [0, 1]}}, "does not fit the cache's tree"),
        ({"heads": {"k": None, "state": [0]}}, r"given for cache\['state'\], but no leaf has"),
        ({"heads": {"k": [0], "state": None}}, r"has 1 entries, but axis 'head' of cache\['k'\]"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layout_of(**options)


def test_lengths_are_matched_after_slicing():
    with pytest.raises(ValueError, match=r"'layer' .* length 2 in the source but 3"):
        jx.KVLink(layout_of(part={"layer": slice(1, 3)}), layout_of(), capacity=1)
