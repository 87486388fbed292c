"""One operator that stands for any fused function, where a dispatch mode or an exported program is to see it.

An exported program then runs the very kernels that the layer does. Hard bins would amplify any other rounding.
"""

import json
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torchbss.core.precision import full_precision
from torchbss.kernels import backends
from torchbss.kernels.backends import Primitive
from torchbss.kernels.operators import Gradients, dense, first_tensor, is_transformed, replay

TENSOR = "<tensor>"
_called: dict[str, Primitive] = {}


def run_fused(function: Primitive, *inputs: Any) -> Any:
    """On the back end's kernel, if the inputs are such as it takes."""
    is_exported = torch.compiler.is_exporting()
    is_foreign = any(type(own) is not Tensor and isinstance(own, Tensor) for own in inputs)
    if (is_foreign and not is_exported) or is_transformed():
        return function(*inputs)
    first = first_tensor(inputs)
    if not (is_exported or torch._C._len_torch_dispatch_stack() or first.is_meta):
        return backends.implementation(function, first.device)(*inputs)
    _called[name := f"{function.__module__}:{function.__qualname__}"] = function
    arguments = json.dumps([TENSOR if isinstance(own, Tensor) else own for own in inputs], default=lambda x: x.item())
    results = torch.ops.torchbss.fused.default(name, arguments, [own for own in inputs if isinstance(own, Tensor)])
    return results[0] if function.__annotations__["return"] is Tensor else tuple(results)


def _function(name: str) -> Primitive:
    """A program that is loaded may name only those of this package, or those that have been called."""
    module, _, own = name.partition(":")
    if name not in _called and module.startswith("torchbss."):
        found = getattr(getattr(import_module(module), own, None), "__wrapped__", None)
        _called.update({name: found} if hasattr(found, "is_fused") else {})  # type: ignore[dict-item]
    if name not in _called:
        raise ValueError(f"the program needs the fused function {name}: export it again with this version of torchbss")
    return _called[name]


def _applied(function: Primitive, arguments: str, *tensors: Tensor) -> list[Tensor]:
    given = iter(tensors)
    results = dense(function(*(next(given) if own == TENSOR else own for own in json.loads(arguments))))
    return [results] if isinstance(results, Tensor) else list(results)


def _run(name: str, arguments: str, tensors: list[Tensor]) -> list[Tensor]:
    return _applied(backends.implementation(_function(name), tensors[0].device), arguments, *tensors)


def _fake(name: str, arguments: str, tensors: list[Tensor]) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in _applied(_function(name), arguments, *tensors)]


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.name, ctx.arguments, tensors = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[None, None, list]:
    def function(*tensors: Tensor) -> list[Tensor]:
        return _applied(_function(ctx.name), ctx.arguments, *tensors)

    with full_precision((tensors := ctx.saved_tensors)[0]):
        found: Gradients = replay(function, grads, tuple(own.requires_grad for own in tensors), *tensors)
    return None, None, list(found)


torch.library.define("torchbss::fused", "(str name, str arguments, Tensor[] tensors) -> Tensor[]")
torch.library.impl("torchbss::fused", "default", _run)
torch.library.register_fake("torchbss::fused", _fake)
torch.library.register_autograd("torchbss::fused", _differentiate, setup_context=_save)
