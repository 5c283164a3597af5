"""The model that every batching peer runs: the file in PEER_MODEL, or else an echo."""

import os
from typing import Any

import numpy as np
import onnxruntime


class Model:
    def __init__(self) -> None:
        self.output = os.environ["PEER_OUTPUT"]
        self.session = None
        if path := os.environ["PEER_MODEL"]:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self.session = onnxruntime.InferenceSession(path, options)
            self.input = self.session.get_inputs()[0].name

    def run(self, rows: Any) -> Any:
        if self.session is None:
            return rows
        return self.session.run(None, {self.input: np.asarray(rows, np.float32)})[0]

    def answer(self, requests: list[Any]) -> list[Any]:
        """Takes and gives KServe's JSON, with one row a request."""
        rows = self.run([request["inputs"][0]["data"] for request in requests])
        head = {"name": self.output, "datatype": "FP32", "shape": [1, len(rows[0])]}
        lists = rows if self.session is None else rows.tolist()
        return [{"outputs": [head | {"data": row}]} for row in lists]
