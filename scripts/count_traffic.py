"""Counts what a method asks of a GPU, without one: the operators that it dispatches and the bytes that they touch.

It runs on meta tensors, which like a GPU's cannot be read, so no step is skipped. A kernel counts as one operator, and
a view as none.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchbss

PACKAGE, RATE = Path(torchbss.__file__).parent, 16000


def caller() -> str:
    """The innermost module above the kernels."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(PACKAGE) and not path.is_relative_to(PACKAGE / "kernels"):
            return str(path.relative_to(PACKAGE))
        frame = frame.f_back
    return ""


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if not function.is_view and not any(word in function.__name__ for word in ("empty", "view")):
            tensors, module = filter(torch.is_tensor, tree_leaves((arguments, result))), caller()
            self.operators[module] += 1
            self.bytes[module] += sum(min(value.nbytes, value.untyped_storage().nbytes()) for value in tensors)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="blind")
    parser.add_argument("--channels", type=int, default=2)
    parser.add_argument("--sources", type=int, default=2)
    options = parser.parse_args()
    layer = torchbss.Separator(RATE, options.sources, options.method).to("meta")
    with torch.no_grad(), Count() as count:
        layer(torch.empty(options.channels, 10 * RATE, device="meta"))
    for module, size in count.bytes.most_common():
        print(f"{count.operators[module]:6} operators {size / 1e6:6.0f} MB  {module}")
    print(f"{count.operators.total():6} operators {count.bytes.total() / 1e6:6.0f} MB  for 10 s")


if __name__ == "__main__":
    main()
