"""Keeps torch's faster and coarser arithmetic out of a separation, whatever the process has chosen for itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from threading import Lock
from typing import Any

import torch
from torch import Tensor

# A setting without a value of its own shows that of one before it. So whichever is still coarse once those before it
# are exact has its own value, and writing that back restores it.
_SETTINGS: dict[str, list[Any]] = {
    "cpu": [torch.backends, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn],  # type: ignore[attr-defined]
    "cuda": [
        torch.backends,
        torch.backends.cudnn,
        torch.backends.cuda.matmul,
        torch.backends.cudnn.conv,  # type: ignore[attr-defined]
        torch.backends.cudnn.rnn,  # type: ignore[attr-defined]
    ],
}
COARSE = ("tf32", "bf16")


class _ExactFloats:
    """The settings belong to the process, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = Lock(), 0, ExitStack()

    @contextmanager
    def on(self, kind: str) -> Iterator[None]:
        try:
            with self.lock:
                self.users += 1
                if any(setting.fp32_precision in COARSE for setting in _SETTINGS.get(kind, ())):
                    self._switch(_SETTINGS[kind])
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.undo.close()

    def _switch(self, settings: list[Any]) -> None:
        # torch's compiler reads the older setting, which raises unless it agrees with the newer ones.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for setting in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                    self.undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                self.undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        for setting in settings:
            if setting.fp32_precision != "ieee":
                self.undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"


_exact_floats = _ExactFloats()


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 in products and convolutions, on the device of ``like``."""
    kind = "cpu" if like.is_meta else like.device.type
    # torch.export would record even a switch that changes nothing, and could not load it again.
    with (
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext(),
        nullcontext() if torch.compiler.is_dynamo_compiling() else _exact_floats.on(kind),
    ):
        yield
