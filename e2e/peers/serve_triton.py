"""A model for Triton's Python backend."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from peer_model import Model


class TritonPythonModel:
    def initialize(self, args: Any) -> None:
        self.model = Model()

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = np.concatenate([r.inputs()[0].as_numpy() for r in requests])
        return [
            triton.InferenceResponse([triton.Tensor(self.model.output, row[None])])
            for row in self.model.run(rows)
        ]
