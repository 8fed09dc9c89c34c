"""The generate example with random weights, against a plain one-device model."""

import functools
import re

import jax
import numpy as np
import pytest
from helpers import devices_of, run_python
from plain_llama import PlainLlama

from jax_ext.examples import _checkpoint, _decode, _engine, _options, _speculate
from jax_ext.examples.generate import generate

# One token, exactly one page, and more than one.
PROMPTS = ["a", "sixteen bytes...", "a prompt that fills more than one page"]
STEPS = 18


def run(folder, *arguments, degrees=(1, 2), prompts=PROMPTS):
    devices_of(max(degrees))
    fixed = ["--model", folder, "--random-weights", "--max-new-tokens", STEPS]
    fixed += ["--prefill-tp", degrees[0], "--decode-tp", degrees[1]]
    fixed += [f"--prompt={prompt}" for prompt in prompts]
    return generate(_options.parse([str(argument) for argument in [*fixed, *arguments]]))


def plain_search(folder, widths, stops=()):
    checkpoint = _checkpoint.random(_checkpoint.read_config(folder))
    model = PlainLlama(checkpoint, rows=max(widths), length=64)
    prompts = map(checkpoint.encode, PROMPTS)
    return [model.search(*request, STEPS, stops) for request in zip(prompts, widths, strict=True)]


def assert_equal(results, expected):
    for result, beams in zip(results, expected, strict=True):
        for got, (ids, logprobs) in zip(result.get("beams", [result]), beams, strict=True):
            assert got["generated_ids"] == ids
            np.testing.assert_allclose(got["logprobs"], logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "degrees",
    [(1, 2), (2, 4), *(pytest.param(x, marks=pytest.mark.slow) for x in [(3, 1), (8, 3)])],
    ids=str,
)
def test_greedy_equals_the_plain_model(tiny_model, degrees):
    folder = tiny_model()
    assert_equal(run(folder, degrees=degrees), plain_search(folder, [1, 1, 1]))


@pytest.mark.gpu_only
def test_the_default_architecture_equals_the_plain_model():
    options = _options.parse(["--random-weights", "--ignore-eos", "--max-new-tokens=8"])
    checkpoint = _checkpoint.random(_checkpoint.Config())
    model = PlainLlama(checkpoint, rows=1, length=64)
    expected = [model.search(checkpoint.encode(prompt), 1, 8) for prompt in options.prompt]
    assert_equal(generate(options), expected)


def test_each_row_stops_at_its_own_end_of_text(tiny_model):
    [[(ids, _)], *_] = plain_search(tiny_model(), [1, 1, 1])
    folder = tiny_model(eos_token_id=[ids[3]])
    results = run(folder)
    assert_equal(results, plain_search(folder, [1, 1, 1], stops=[ids[3]]))
    assert len(results[0]["generated_ids"]) <= 4 < max(len(r["generated_ids"]) for r in results)


def test_beams_of_different_widths_equal_the_plain_search(tiny_model):
    [[(ids, _)], *_] = plain_search(tiny_model(), [1, 1, 1])
    folder = tiny_model(eos_token_id=ids[1])
    expected = plain_search(folder, [3, 2, 3], stops=[ids[1]])
    assert {len(ids) < STEPS for beams in expected for ids, _ in beams} == {True, False}
    assert_equal(run(folder, "--beams", 3, 2, 3), expected)


@pytest.mark.slow
def test_sampling_follows_the_seed_and_the_filters_at_any_degree(tiny_model):
    folder, settings = tiny_model(), ["--temperature=1.5", "--top-k=4", "--top-p=0.95"]
    first, other_degree, other_seed = (
        [result["generated_ids"] for result in run(folder, *settings, seed, degrees=degrees)]
        for seed, degrees in [("--seed=1", (1, 2)), ("--seed=1", (1, 1)), ("--seed=2", (1, 1))]
    )
    assert first == other_degree != other_seed
    checkpoint = _checkpoint.random(_checkpoint.read_config(folder))
    prompt, ids = checkpoint.encode(PROMPTS[0]), first[0]
    table = PlainLlama(checkpoint, STEPS, 64).logprobs([prompt + ids[:i] for i in range(STEPS)])
    places = [int((row > row[token]).sum()) for row, token in zip(table, ids, strict=True)]
    assert 0 < max(places) < 4


@pytest.mark.parametrize(
    "settings",
    [pytest.param([], marks=pytest.mark.slow), ["--temperature=0.7", "--top-k=2"]],
    ids=str,
)
def test_speculation_keeps_the_tokens_and_saves_steps(tiny_model, settings, capsys):
    folder, prompt = tiny_model(), PROMPTS[2:]
    [plain] = run(folder, *settings, "--max-new-tokens=90", degrees=(1, 1), prompts=prompt)
    capsys.readouterr()
    got = run(folder, *settings, "--max-new-tokens=90", "--speculate=3", prompts=prompt)
    assert_equal(got, [[(plain["generated_ids"], plain["logprobs"])]])
    report = r"decoded (\d+) steps.*\naccepted (\d+) of (\d+) drafted tokens: (\d+)%"
    steps, accepted, drafted, rate = map(int, re.search(report, capsys.readouterr().err).groups())
    assert 0 < accepted == 90 - steps < drafted
    assert rate == round(100 * accepted / drafted)


@pytest.mark.slow
def test_rows_that_speculate_stop_each_at_its_own_end(tiny_model):
    [[(ids, _)], *_] = plain_search(tiny_model(), [1, 1, 1])
    folder = tiny_model(eos_token_id=[ids[3]])
    assert_equal(run(folder, "--speculate=20"), plain_search(folder, [1, 1, 1], stops=[ids[3]]))


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # The longest match,
        ([1, 2, 3, 1, 4, 5, 6, 1], [4, 5, 6]),  # and of those the latest.
        ([7, 1, 2, 1], [2, 1, 2]),
    ],
)
def test_a_draft_continues_an_earlier_match(text, draft):
    assert _speculate.look_up(text, 3) == draft


def test_a_step_in_bfloat16_has_one_call_for_each_layer(tiny_model):
    checkpoint = _checkpoint.random(_checkpoint.read_config(tiny_model()))
    engine = _engine.Engine(checkpoint, devices_of(2), "bfloat16", last_page=1)
    state = _decode.first_state([[1]], _engine.page_table([2]), _decode.Sampling())
    text = engine.compile(
        functools.partial(_decode.step, engine), engine.replicate(state)
    ).as_text()
    assert text.count('custom_call_target="jax_ext_matmul_chain"') == 1 + checkpoint.config.layers
    assert text.count('custom_call_target="jax_ext_all_reduce') == 1  # The embedding's.


@pytest.mark.slow
def test_bfloat16_stays_close_to_float32(tiny_model):
    folder = tiny_model()
    results = run(folder, "--dtype=bfloat16")
    checkpoint = _checkpoint.random(_checkpoint.read_config(folder))
    table = PlainLlama(checkpoint, 3, 64).logprobs(list(map(checkpoint.encode, PROMPTS)))
    for result, row in zip(results, table, strict=True):
        assert result["logprobs"][0] == pytest.approx(row[result["generated_ids"][0]], abs=0.1)
        assert result["logprobs"][0] == pytest.approx(row.max(), abs=0.1)


def test_the_decode_step_is_traced_once(tiny_model, monkeypatch):
    traces, step = [], _decode.step
    monkeypatch.setattr(_decode, "step", lambda *args: traces.append(1) or step(*args))
    assert len(run(tiny_model())[0]["generated_ids"]) == STEPS
    assert len(traces) == 1


def test_the_decode_step_does_not_copy_the_pool(tiny_model):
    checkpoint = _checkpoint.random(_checkpoint.read_config(tiny_model()))
    engine = _engine.Engine(checkpoint, devices_of(2), "float32", last_page=4098)
    table = _decode.decode_table([[1, 2]], 4)
    state = engine.replicate(_decode.first_state([[1, 2]], table, _decode.Sampling()))
    with engine.workspace:
        program = engine.compile(functools.partial(_decode.step, engine), state)
    parts = [leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(engine.cache)]
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= sum(parts)
    assert memory.temp_size_in_bytes < parts[0]
    assert not re.search(r"\[4099,[\d,]*\]\S* copy\(", program.as_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--decode-tp=0"], "0 is not from 1 to 16"),
        (["--max-new-tokens=x"], "invalid int value"),
        (["--processes=2"], "--process-id go together"),
        (["--top-p=0.9"], "need a --temperature"),
        (["--temperature=nan"], "nan is not from 0"),
        (["--beams", "2", "--temperature=1"], "does not sample"),
        (["--beams", "2", "--speculate=1"], "does not speculate"),
        (["--beams", "2", "3", "4"], "3 widths for 2 prompts"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        _options.parse(arguments)
    assert message in capsys.readouterr().err


def test_an_empty_prompt_is_refused(tiny_model):
    with pytest.raises(ValueError, match="--prompt is empty"):
        run(tiny_model(), prompts=["a", ""])


def test_a_missing_folder_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(ValueError, match="missing, but there is no such folder"):
        run(tmp_path / "missing")


@pytest.mark.cpu_only
def test_an_unknown_architecture_is_one_line_of_error(tiny_model):
    arguments = ["--random-weights", "--model", tiny_model(attention_bias=True)]
    done = run_python("-m", "jax_ext.examples.generate", *arguments, returncode=1)
    assert (
        "config.json has attention_bias=true, and this example supports only false" in done.stderr
    )
    assert "Traceback" not in done.stderr
