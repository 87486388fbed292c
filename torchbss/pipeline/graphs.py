"""Replays a separator from a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbss.core.batches import check_lengths
from torchbss.core.devices import records_graph
from torchbss.core.options import whole_number
from torchbss.kernels import first_call
from torchbss.pipeline.inspection import Inspect, deferred


class Graphed(nn.Module):
    """Records a separator in a CUDA graph at the first call with each shape, and replays it at later ones.

    A replay is one launch in place of hundreds, which is what a small batch waits for. It sees new inputs, ``lengths``
    and parameter values, but not changed options. On the CPU, or where gradients are recorded, the separator is simply
    called. Each graph holds the memory of one call, so only the ``max_graphs`` most recently used are kept. Use it from
    one thread and stream. If the separator inspects its input, a replay ends in one read of the device, and a batch
    that may have a fault is separated again without the graph.

    >>> import torchbss
    >>> device = "cuda" if torch.cuda.is_available() else "cpu"
    >>> separator = Graphed(torchbss.Separator(16000, method="auxiva", n_iter=5)).to(device)
    >>> separator(torch.randn(4, 2, 8000, device=device)).shape
    torch.Size([4, 2, 8000])
    """

    def __init__(self, separator: nn.Module, max_graphs: int = 4) -> None:
        super().__init__()
        self.separator, self.max_graphs = separator, whole_number("max_graphs", max_graphs, 1)
        self._graphs: dict[tuple, tuple[list[Tensor], Callable[[], Tensor], Tensor | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_graphs": {}}

    def forward(self, x: Any, lengths: Any = None) -> Tensor:
        if not getattr(x, "is_cuda", False) or records_graph(x, *self.parameters()):
            return self.separator(x) if lengths is None else self.separator(x, lengths)
        return self._replay(x, lengths)

    def _replay(self, x: Tensor, lengths: Any) -> Tensor:
        shape = torch.Size() if lengths is None else torch.as_tensor(lengths).shape
        inputs = [x] if (flat := check_lengths(lengths, x, shape)) is None else [x, flat.view(shape)]
        # A graph holds addresses, so a moved or replaced parameter needs a new one.
        addresses = [value.data_ptr() for value in (*self.parameters(), *self.buffers())]
        key = (self.separator.training, *addresses, *[(value.shape, value.dtype, value.device) for value in inputs])
        with torch.inference_mode(False), torch.no_grad():
            if key in self._graphs:
                held, replay, alarm = self._graphs.pop(key)
            else:
                if len(self._graphs) == self.max_graphs:
                    del self._graphs[next(iter(self._graphs))]
                held = [value.clone() for value in inputs]
                inspects = any(isinstance(module, Inspect) for module in self.separator.modules())
                alarm = x.new_zeros((), dtype=torch.bool) if inspects else None
                replay = _capture(self.separator if alarm is None else partial(self._unread, alarm), held)
            self._graphs[key] = held, replay, alarm
            for slot, value in zip(held, inputs, strict=True):
                slot.copy_(value)
            output = replay().clone()
            return self.separator(*inputs) if alarm is not None and alarm else output

    def _unread(self, alarm: Tensor, *inputs: Tensor) -> Tensor:
        with deferred(alarm):
            return self.separator(*inputs)


@contextmanager
def _setting(read: Callable[[], Any], write: Callable[[Any], Any], value: str) -> Iterator[None]:
    previous = read()
    with warnings.catch_warnings(action="ignore"):  # torch calls both settings experimental
        write(value)
    try:
        yield
    finally:
        write(previous)


def _capture(separator: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], Tensor]:
    """A function that runs ``separator(*inputs)`` again, into the same output tensor."""
    device, library = inputs[0].device, torch.backends.cuda.preferred_linalg_library
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    first_call.forgo()
    # The other library, MAGMA, works outside the stream.
    with torch.cuda.device(device), torch.cuda.stream(stream), _setting(library, library, "cusolver"):
        separator(*inputs)  # builds the kernels and the FFT plans
        try:  # a wait inside the capture would end in an obscure CUDA error
            with _setting(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, "error"):
                separator(*inputs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise ValueError(
                "the separator waits for the GPU, so a graph cannot hold it. Move it to the input's device, and give "
                "no lengths with method='auto', dereverberate=True or a time-domain method: they pick sizes from them"
            ) from error
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = separator(*inputs)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
