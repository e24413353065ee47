"""Continues a text with a language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dfa.cli.command import Parser, run_command

if TYPE_CHECKING:
    from dfa.parallel.world import World


def main(world: World) -> None:
    from dfa.config.sources import add_flags, resolve
    from dfa.model import Model
    from dfa.training.console import printable

    parser = Parser("generate", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model file, from --task language")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="how the text starts (default: a new line)")
    parser.add_argument("--length", type=int, default=500, metavar="N", help="characters to add (default: 500)")
    parser.add_argument(
        "--temperature", type=float, default=0.8, metavar="X", help="0 takes the likeliest character (default: 0.8)"
    )
    parser.add_argument("--top-k", type=int, metavar="N", help="draw from only the N likeliest characters")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the draws (default: 0)")
    add_flags(parser, ["device", "threads"])
    given = parser.parse_args()

    def write() -> None:
        model = Model.read(given.model)
        model.settings = resolve({"device": given.device, "threads": given.threads})
        text = model.generate(given.prompt, given.length, given.temperature, given.top_k, given.seed)
        print(printable(text))

    world.attempt(write, [0])


if __name__ == "__main__":
    run_command(main)
