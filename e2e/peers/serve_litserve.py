"""Usage: serve_litserve.py ROWS WAIT_MILLIS WORKERS PORT"""

import sys
from typing import Any

import litserve
from peer_model import Model


class API(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self.model = Model()

    def predict(self, x: Any) -> Any:
        if self.max_batch_size == 1:
            return self.model.answer([x])[0]
        return self.model.answer(x)


if __name__ == "__main__":
    rows, wait, workers, port = map(int, sys.argv[1:5])
    api = API(max_batch_size=rows, batch_timeout=wait / 1000)
    server = litserve.LitServer(api, "cpu", workers_per_device=workers, fast_queue=True)
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False)
