"""Usage: search.py LIBRARY CALLERS VECTORS QUERIES SCORES

For each number of seconds on standard input, searches for the queries again and again
for that long, checks each answer's scores, and prints the queries a second.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss
import numpy as np

library, callers = sys.argv[1], int(sys.argv[2])
vectors, queries, right = (np.load(path) for path in sys.argv[3:6])
top = right.shape[1]


def with_faiss() -> Callable[[], Any]:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    # Below this many values in a batch, it would leave BLAS out.
    faiss.cvar.distance_compute_blas_threshold = 1 if library == "faiss-blas" else 2**30
    return lambda: index.search(queries, top)[1]


def with_numpy() -> Any:
    scores = queries @ vectors.T
    ids = np.argpartition(scores, -top)[:, -top:]
    return np.take_along_axis(ids, np.argsort(-np.take_along_axis(scores, ids, 1)), 1)


search = with_numpy if library == "numpy" else with_faiss()


def keep_searching(until: float) -> int:
    answered = 0
    while time.monotonic() < until:
        # Each library breaks ties in its own way.
        if not np.array_equal(
            np.einsum("qd,qkd->qk", queries, vectors[search()]), right
        ):
            raise ValueError("a wrong answer")
        answered += len(queries)
    return answered


with ThreadPoolExecutor(callers) as pool:
    for line in sys.stdin:
        start = time.monotonic()
        answered = sum(pool.map(keep_searching, [start + float(line)] * callers))
        print(answered / (time.monotonic() - start), flush=True)
