"""python -m refseg_fast.demo"""

from collections.abc import Sequence

from refseg_fast import cli
from refseg_fast.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(
        prog=cli.program("demo"),
        description="Serves a page on which you drop a photo, type phrases and see their masks. "
        "Only this computer can reach it. Stop it with Ctrl-C.",
    )
    add = parser.add_argument
    add("checkpoint", nargs="?", default="starter", help="a run folder or an export (default: starter)")
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--port", type=int, help="the port to listen on (default: the first free one from 7860)")
    add("--device", default="auto", help=cli.DEVICE_HELP)
    arguments = parser.parse_args(argv)
    if arguments.port is not None and not 0 < arguments.port < 2**16:
        raise InputError(f"--port must be from 1 to 65535, not {arguments.port}")

    from refseg_fast.inference.demo_page import serve

    serve(arguments.checkpoint, arguments.port, device=arguments.device, model=arguments.model)
    return 0
