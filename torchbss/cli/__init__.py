"""The ``torchbss`` command. A subcommand's module loads only when it runs, so help and typing errors need no torch."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from torchbss.cli.arguments import PASSED_ON, parser
from torchbss.io.messages import complain


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Leaving by an exception removes unfinished files. A signal that is ignored, as under nohup, stays so."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def leave(number: int, _: object) -> None:
        for other in previous:  # a closing terminal sends a second one, which would cut the removal short
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    previous = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        for number in previous:
            signal.signal(number, leave)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _loaded(name: str) -> ModuleType:
    """Importing torch makes a million objects that stay, which the collector would walk again and again."""
    if name not in sys.modules:
        gc.disable()
        try:
            import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[name]


def _skip_last_collections() -> None:
    """They would walk all of torch's objects, for up to a second. Triton needs them, or it reports leaks."""
    (gc.unfreeze if "triton" in sys.modules else gc.freeze)()


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    atexit.register(_skip_last_collections)
    try:
        if argv and argv[0] in PASSED_ON:
            return _loaded(PASSED_ON[argv[0]].module).main(argv[1:])
        options = vars(parser().parse_args(argv))
        with _exit_on_signals():
            return _loaded(f"torchbss.cli.{options.pop('command')}").run(**options)
    except (ValueError, OSError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 128 + signal.SIGINT
