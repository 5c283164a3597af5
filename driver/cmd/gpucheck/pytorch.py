"""The examples' work in plain PyTorch, at float32.

Usage: pytorch.py DEVICE search VECTORS QUERIES DIM TOP RUNS
       pytorch.py DEVICE llama CHECKPOINT TOKENS PROMPT...

Prints JSON: the seconds of a median search or of one text, and the ids that came of it.
As with a kernel, the input starts in the host's memory, and the answer ends there.
"""

import json
import math
import statistics
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

device, work, *args = sys.argv[1:]


def floats(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


def search(vectors_file: str, queries_file: str, dim: int, top: int) -> Any:
    vectors = floats(Path(vectors_file).read_bytes()).view(-1, dim).to(device)
    queries = floats(Path(queries_file).read_bytes()).view(-1, dim)
    return lambda: (queries.to(device) @ vectors.T).topk(top).indices.flatten().tolist()


class Llama:
    def __init__(self, checkpoint: bytes) -> None:
        header = struct.unpack("<7i", checkpoint[:28])
        width, hidden, layers, heads, kv_heads, vocabulary, context = header
        self.rest = floats(checkpoint[28:]).to(device)
        self.head_size = size = width // heads
        self.embeddings = self.take(abs(vocabulary), width)
        kv_width = kv_heads * size
        shapes = [(width,), (width, width), (kv_width, width), (kv_width, width)]
        shapes += [(width, width), (width,)]
        shapes += [(hidden, width), (width, hidden), (hidden, width)]
        self.layers = list(zip(*(self.take(layers, *s) for s in shapes), strict=True))
        self.final_norm = self.take(width)
        self.take(context, size)
        own = vocabulary < 0
        self.classifier = self.take(-vocabulary, width) if own else self.embeddings

        self.cache = torch.zeros(layers, 2, 1, kv_heads, context, size, device=device)
        speeds = 10000 ** (-torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(context), speeds).to(device)
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def take(self, *shape: int) -> Any:
        count = math.prod(shape)
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.view(shape)

    def rotate(self, x: Any, at: int) -> Any:
        pairs = torch.view_as_complex(x.view(-1, self.head_size // 2, 2))
        return torch.view_as_real(pairs * self.turns[at]).flatten(1)

    def next(self, token: int, at: int) -> int:
        x = self.embeddings[token]
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            attention_norm, query, key, value, output, feed_norm, gate, down, up = layer
            n = F.rms_norm(x, x.shape, attention_norm, 1e-5)
            keys[0, :, at] = self.rotate(key @ n, at)
            values[0, :, at] = (value @ n).view(-1, self.head_size)
            q = self.rotate(query @ n, at)[None, :, None]
            k, v = keys[:, :, : at + 1], values[:, :, : at + 1]
            attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
            x = x + output @ attended.flatten()
            n = F.rms_norm(x, x.shape, feed_norm, 1e-5)
            x = x + down @ (F.silu(gate @ n) * (up @ n))
        n = F.rms_norm(x, x.shape, self.final_norm, 1e-5)
        return int((self.classifier @ n).argmax())

    def generate(self, prompt: list[int], tokens: int) -> list[int]:
        text = list(prompt)
        for at in range(len(prompt) + tokens - 1):
            token = self.next(text[at], at)
            if at + 1 == len(text):
                text.append(token)
        return text[len(prompt) :]


def report(run: Callable[[], list[int]], runs: int) -> None:
    ids, seconds = run(), []  # The first run warms it up.
    for _ in range(runs):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    result = {"Seconds": statistics.median(seconds), "IDs": ids}
    print(json.dumps(result | {"Version": torch.__version__}))


with torch.inference_mode():
    if work == "search":
        report(search(args[0], args[1], int(args[2]), int(args[3])), int(args[4]))
    else:
        model, prompt = Llama(Path(args[0]).read_bytes()), list(map(int, args[2:]))
        report(lambda: model.generate(prompt, int(args[1])), 1)
