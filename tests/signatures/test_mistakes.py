"""A call that does not fit its op's signature is refused by name, while tracing and natively.

Each mistake is one change to a good call. The ops are local, so that one device runs them.
"""

import re
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, mesh_of
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._primitive.call import flatten
from jax_ext._primitive.op import Op
from jax_ext._runtime import BUILD

HISTORY, ROW = np.zeros((1, 1, 2, 4), np.float32), np.ones((1, 1, 4), np.float32)
AT, INDEX = np.zeros(1, np.int32), jax.ShapeDtypeStruct((), jnp.int32)
like = jax.ShapeDtypeStruct


class Call(NamedTuple):
    op: str
    operands: dict
    results: dict
    settings: dict
    in_place: bool = False

    def but(self, operands=(), results=(), **settings):
        return self._replace(
            operands=self.operands | dict(operands),
            results=self.results | dict(results),
            settings=self.settings | settings,
        )


MERGE = Call(
    "merge_fragments",
    {"history": HISTORY, "fragments": [ROW, 2 * ROW], "slots": AT, "offsets": AT},
    {"history": like(HISTORY.shape, HISTORY.dtype), "status": INDEX},
    {},
    in_place=True,
)
PAIR = Call(
    "pair_pages",
    {"source_pages": AT, "target_pages": AT + 1},
    {"status": INDEX, "work": like((2, 4), jnp.int32), "set": like((3,), jnp.int32)},
    {"pool": 2},
)
SUM = Call("all_reduce", {"x": ROW}, {"sum": like(ROW.shape, ROW.dtype)}, {"shots": 1})
QUANT = Call(
    "all_reduce_norm_quant",
    {"x": ROW, "weight": ROW[0, 0]},
    SUM.results | {"values": like((1, 1, 4), jnp.int8), "scales": like((1, 1, 1), jnp.float32)},
    {"shots": 1, "eps": 0.0, "norm": "rms", "weight_offset": 0.0}
    | {"format": "int8", "group_size": 4, "keep_normed": 0},
)

DTYPE, AXES = "has the wrong dtype: it must be", "has the wrong number of axes: it must have"
MISTAKES = {
    "the operand slots is missing": MERGE.but({"slots": None}),
    "the operand fragments is missing": MERGE.but({"fragments": []}),
    "the operand count is unknown": MERGE.but({"count": AT}),
    "the operand pages is unknown": PAIR.but({"pages": AT}),  # Another op has it.
    "the operand slots is given twice": MERGE.but({"slots": [AT, AT]}),
    f"the operand slots {DTYPE} int32, not uint32": MERGE.but({"slots": AT.astype(np.uint32)}),
    f"the operand counts {DTYPE} int32": MERGE.but({"counts": AT.astype(np.int16)}),
    f"the operand fragments {DTYPE} that of history, not float16": MERGE.but(
        {"fragments": [ROW, ROW.astype(np.float16)]}
    ),
    f"the operand slots {AXES} 1, not 0": MERGE.but({"slots": AT[0]}),
    f"the operand fragments {AXES} 3 to 4, not 2": MERGE.but({"fragments": [ROW[0]]}),
    "the result set is missing": PAIR.but(results={"set": None}),
    "the result found is unknown": PAIR.but(results={"found": INDEX}),
    f"the result status {DTYPE} int32, not float32": PAIR.but((), {"status": like((), "float32")}),
    f"the result work {AXES} 2, not 0": PAIR.but(results={"work": INDEX}),
    "the setting pool is missing": PAIR.but(pool=None),
    "the setting pools is unknown": PAIR.but(pools=2),
    "the setting pool must be an integer, not '2.5'": PAIR.but(pool=2.5),
    "the setting pool must be an integer, not '2'": PAIR.but(pool="2"),
    "the op needs a group": SUM,
}
IN_GROUP = {
    f"the operand x {DTYPE} float32 or bfloat16 or float16, not int32": QUANT.but({"x": AT}),
    f"the operand x {AXES} 1 or more, not 0": QUANT.but({"x": ROW[0, 0, 0]}),
    "the setting norm must be rms or layer, not 'l2'": QUANT.but(norm="l2"),
    "the setting eps must be a number, not 'small'": QUANT.but(eps="small"),
    "the op takes no group": PAIR,
}


def traced(call, group=None):
    return Op(call.op, lambda *_, **__: call.results)(group, call.operands, **call.settings)


def foreign(call, group=None, build=BUILD):
    """The custom call, made without our primitives."""
    inputs, outputs = flatten(call.operands), flatten(call.results)
    names = [name for name, _ in inputs]
    attributes = {
        "build": build,
        "op": call.op,
        "key": group.key if group else 0,
        "call": 1 << 32,
        "operands": Counter(names),
        "results": Counter(name for name, _ in outputs),
        "settings": {name: value for name, value in call.settings.items() if value is not None},
    }
    results = jax.ffi.ffi_call(
        f"jax_ext_{call.op}",
        [result for _, result in outputs],
        input_output_aliases={names.index("history"): 0} if call.in_place else {},
    )(*(operand for _, operand in inputs), **attributes)
    return {name: result for (name, _), result in zip(outputs, results, strict=True)}


@pytest.fixture(scope="module")
def ws():
    with jx.Workspace(mesh_of(1), "tp") as ws:
        yield ws


def run(path, call, ws=None):
    def body():
        return path(call, ws and ws._group)

    if ws:
        body = jax.shard_map(body, mesh=mesh_of(1), in_specs=(), out_specs=P(), check_vma=False)
    return jax.block_until_ready(jax.jit(body)())


def refused(path, call, message):
    kinds = TypeError if path is traced else (jax.errors.JaxRuntimeError, ValueError)
    return pytest.raises(kinds, match=re.escape(f"jax_ext.{call.op}: {message}"))


both_paths = pytest.mark.parametrize("path", [traced, foreign])


@both_paths
def test_the_calls_are_good_before_they_are_changed(path, ws):
    merged = run(path, MERGE)
    assert_same_bits(merged["history"], np.stack([ROW, 2 * ROW], axis=2))
    assert merged["status"] == run(path, PAIR)["status"] == jx.Status.OK
    assert_same_bits(run(path, SUM, ws)["sum"], ROW)
    assert_same_bits(run(path, QUANT, ws)["values"], np.full((1, 1, 4), 127, np.int8))


@both_paths
@pytest.mark.parametrize("message", [*MISTAKES, *IN_GROUP])
def test_a_mistake_is_named(path, message, ws):
    call = (MISTAKES | IN_GROUP)[message]
    with refused(path, call, message):
        run(path, call, ws if message in IN_GROUP else None)


def test_a_result_that_should_be_in_place_must_be_aliased():
    with refused(foreign, MERGE, "the result history must be aliased to its operand"):
        run(foreign, MERGE._replace(in_place=False))


def test_a_call_that_another_build_compiled_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="compiled by another build of jax_ext"):
        jax.jit(lambda: foreign(PAIR, build="0" * 16))()


def test_codes_must_have_the_dtype_of_their_format(ws):
    with refused(foreign, QUANT, f"the result values {DTYPE} float8_e4m3fn, not int8"):
        run(foreign, QUANT.but(format="fp8"), ws)


@pytest.mark.parametrize(
    "rules",
    [{"sharded": ["logit"]}, {"rows": ["logit"]}, {"follows": {"ids": ["logit"]}}],
)
def test_the_rules_of_a_primitive_may_name_only_its_buffers(rules):
    with pytest.raises(TypeError, match=r"jax_ext\.top_k: the buffer logit is unknown"):
        Op("top_k", dict, **rules)
