"""The page's server: three files, the model's labels, and its answer to a drawing."""

import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from dfa.demo.drawing import drawing_kind, model_input
from dfa.model import Model

LARGEST_REQUEST = 1 << 19
_PAGE = Path(__file__).parent / "page"
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}


class DemoServer(ThreadingHTTPServer):
    def __init__(self, model: Model, port: int) -> None:
        self.model, self.kind, self._turn = model, drawing_kind(model.description.encoding), threading.Lock()
        self.answer([[[0, 0, 0], [1, 1, 1]]])  # compiles now, so that the first stroke is answered at once
        super().__init__(("127.0.0.1", port), _Handler)

    def answer(self, drawing: object) -> list[float]:
        strokes = [np.array(stroke, float) for stroke in drawing] if isinstance(drawing, list) else []
        if not strokes or any(stroke.shape[1:] != (3,) or not (np.abs(stroke) < 1e15).all() for stroke in strokes):
            raise ValueError("a drawing is a list of strokes, each a list of [t, x, y]")
        with self._turn:
            return list(map(float, self.model.predict_proba(model_input(self.model.description.encoding, strokes))[0]))


class _Handler(BaseHTTPRequestHandler):
    server: DemoServer
    timeout = 10

    def do_GET(self) -> None:
        if self._foreign():
            return
        if self.path == "/model":
            model = self.server.model
            self._send_json(
                {
                    "kind": self.server.kind,
                    "labels": list(map(str, model.labels or ())),
                    "network": str(model.description.network),
                }
            )
        elif self.path in _FILES:
            name, kind = _FILES[self.path]
            self._send(kind, (_PAGE / name).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if self._foreign():
            return
        length = self.headers.get("Content-Length", "")
        if self.path != "/predict":
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not length.isdecimal() or len(length) > 9 or int(length) > LARGEST_REQUEST:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, explain=f"A drawing may have {LARGEST_REQUEST} bytes")
        else:
            try:
                self._send_json(self.server.answer(json.loads(self.rfile.read(int(length)))))
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _foreign(self) -> bool:
        """Another site's page can reach a loopback port, under its own name or from its own origin."""
        host = self.headers.get("Host", "")
        foreign = (
            host.partition(":")[0] not in ("127.0.0.1", "localhost")
            or self.headers.get("Origin", f"http://{host}") != f"http://{host}"
        )
        if foreign:
            self.send_error(HTTPStatus.FORBIDDEN)
        return foreign

    def _send_json(self, value: object) -> None:
        self._send("application/json", json.dumps(value).encode())

    def _send(self, kind: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)
