"""Serves a page on this machine only, where you draw and a gesture or digit model answers."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command
from dfa.errors import DfaError, SharedError

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    from dfa.demo.server import DemoServer
    from dfa.model import Model

    parser = Parser("demo", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model file")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    request = parser.parse_args()
    if world.size > 1:
        raise SharedError("run dfa.demo without mpiexec")
    model = Model.read(request.model)
    try:
        server = DemoServer(model, request.port)
    except (OSError, OverflowError) as error:
        raise DfaError(f"cannot listen on port {request.port} ({error}). Choose another --port") from None
    with server, suppress(KeyboardInterrupt):
        print(f"Draw at http://127.0.0.1:{server.server_port}/ (Ctrl-C stops)", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    run_command(main)
