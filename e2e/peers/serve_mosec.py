"""Usage: serve_mosec.py ROWS WAIT_MILLIS WORKERS [mosec's flags]"""

import sys
from typing import Any

import mosec
import msgspec
from peer_model import Model


class Worker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def deserialize(self, data: bytes) -> Any:
        return msgspec.json.decode(data)

    def serialize(self, data: Any) -> Any:
        return msgspec.json.encode(data)

    def forward(self, data: Any) -> Any:
        if self.max_batch_size == 1:
            return self.model.answer([data])[0]
        return self.model.answer(data)


if __name__ == "__main__":
    rows, wait, workers = map(int, sys.argv[1:4])
    server = mosec.Server()
    # It takes a wait of 0 for its default of 10 ms.
    server.append_worker(Worker, workers, rows, max(wait, 1))
    server.run()
