"""Holds Caravan's answers under load to ONNX Runtime's for each request alone.

interop_test.go starts the cluster and runs this file.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.request import urlopen

import numpy as np
import onnxruntime
import pytest
import tritonclient.http
from numpy.random import Generator
from numpy.typing import NDArray
from test_tritonclient import ADDR, MODELS, SENTENCES, Arrays, Triton, tokenize
from tritonclient.utils import InferenceServerException

CLIENTS, REQUESTS = 16, 12


def floats(random: Generator, *row: int) -> NDArray[np.float32]:
    """Returns a few rows or more than a batch holds, of small numbers or large."""
    shape = (random.choice([1, 1, 1, 1, 1, 2, 2, 3, 3, 40]), *row)
    return random.random(shape, dtype=np.float32) * np.float32(random.choice([1, 500]))


def lookup(random: Generator) -> Arrays:
    nodes = floats(random, 1)
    return {"nodes": nodes, "edges": random.integers(len(nodes), size=random.choice(4))}


def gain(random: Generator) -> Arrays:
    given = (
        {"gain": random.random(1, dtype=np.float32)} if random.choice(3) == 0 else {}
    )
    return {"x": floats(random, 2), **given}


# Their tokens are equally many, so they could share a batch.
TOKENS = [tokenize([s]) for s in SENTENCES if s.startswith("A caravan")]


def sentence(random: Generator) -> Arrays:
    return TOKENS[random.choice(len(TOKENS))]


def answer_alone(session: Any, request: Arrays) -> dict[str, NDArray[Any]]:
    answer = {}
    for spec, output in zip(
        session.get_outputs(), session.run(None, request), strict=True
    ):
        if isinstance(output, list):  # ZipMap's dictionaries
            output = np.array([list(row.values()) for row in output], np.float32)
        answer[spec.name] = output
    return answer


def batches(model: str) -> int:
    with urlopen(f"http://{ADDR}/metrics") as metrics:
        pattern = rf'caravan_batch_rows_count{{model="{model}"}} (\d+)'
        return sum(map(int, re.findall(pattern, metrics.read().decode())))


@pytest.mark.parametrize(
    ("model", "batched", "draw"),
    [
        ("quantized", False, lambda random: {"x": floats(random, 4)}),
        ("lookup", False, lookup),
        ("cumsum", False, lambda random: {"x": floats(random, 1, 1)}),
        ("softmax", False, lambda random: {"x": floats(random, 4)}),
        ("filter", False, lambda random: {"x": floats(random, 4)}),
        ("gain", True, gain),
        ("zipmap", True, lambda random: {"x": floats(random, 2)}),
        ("minilm", True, sentence),
        ("minilm-int8", False, sentence),
    ],
)
def test_no_answer_depends_on_its_batch(
    model: str, batched: bool, draw: Callable[[Generator], Arrays]
) -> None:
    session = onnxruntime.InferenceSession(MODELS / f"{model}.onnx")

    def client(seed: int) -> None:
        random = np.random.default_rng(seed)
        with tritonclient.http.InferenceServerClient(ADDR) as http:
            for _ in range(REQUESTS):
                request = draw(random)
                result = Triton(tritonclient.http, http).infer(model, request)
                for name, want in answer_alone(session, request).items():
                    got = result.as_numpy(name)
                    np.testing.assert_allclose(got, want, 1e-5, 1e-4, strict=True)

    before = batches(model)
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    ran, sent = batches(model) - before, CLIENTS * REQUESTS
    assert ran < sent if batched else ran == sent


def test_a_token_outside_the_vocabulary_is_the_callers_fault() -> None:
    request = {**TOKENS[0], "input_ids": TOKENS[0]["input_ids"] + 1_000_000}
    with (
        tritonclient.http.InferenceServerClient(ADDR) as http,
        pytest.raises(InferenceServerException) as refusal,
    ):
        Triton(tritonclient.http, http).infer("minilm", request)
    assert refusal.value.status() == "400"
