"""The one piece of autograd plumbing: makes a specification a ``torch.ops.torchbss`` operator for all back ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchbss.core.devices import records_graph
from torchbss.core.precision import full_precision
from torchbss.kernels import backends
from torchbss.kernels.backends import Primitive

Gradients = tuple[Tensor | None, ...]
PRECISIONS = {torch.float32, torch.float64, torch.complex64, torch.complex128}  # that have kernels


def operator(
    specification: Primitive,
    backward: Callable[..., Gradients] | None = None,
    fake: Primitive | None = None,
    is_linear: bool = False,
) -> Primitive:
    """Registers a plain-torch function under its own name. The operator keeps only its inputs for backward.

    ``backward(grad, needed, *inputs)`` returns the gradients of the leading inputs. By default autograd
    differentiates the specification. ``fake`` gives the output's shape, where fake tensors cannot run that. If it
    ``is_linear`` in its first input, only that input's shape is kept.
    """
    name = specification.__name__
    gradients = backward or partial(replay, specification)

    def run(*inputs: Any) -> Any:
        return dense(backends.implementation(specification, first_tensor(inputs).device)(*inputs))

    def save(ctx: Any, inputs: tuple, output: Any) -> None:
        if is_linear:
            inputs = inputs[0].new_empty(()).expand_as(inputs[0]), *inputs[1:]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]

    def differentiate(ctx: Any, *grads: Tensor) -> Gradients:
        inputs = [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.settings, strict=True)
        ]
        with full_precision(grads[0]):
            leading = gradients(grads if len(grads) > 1 else grads[0], ctx.needs_input_grad, *inputs)
        return *leading, *[None] * (len(inputs) - len(leading))

    # torch.library.custom_op would do the same, but imports the compiler, for over a second, on its first call.
    qualified = f"torchbss::{name}"
    torch.library.define(qualified, torch.library.infer_schema(specification, mutates_args=()))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, lambda *inputs: dense((fake or specification)(*inputs)))
    torch.library.register_autograd(qualified, differentiate, setup_context=save)
    registered = getattr(torch.ops.torchbss, name).default

    def call(*inputs: Any) -> Any:
        first = first_tensor(inputs)
        if first.dtype not in PRECISIONS or is_transformed():
            return dense(specification(*inputs))
        is_watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or records_graph(*inputs)
        return run(*inputs) if type(first) is Tensor and not (first.is_meta or is_watched) else registered(*inputs)

    return call


def is_transformed() -> bool:
    """Under ``torch.func`` or forward-mode differentiation, which a kernel would drop or fail on."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def first_tensor(inputs: tuple) -> Tensor:
    return inputs[0] if inputs[0] is not None else first_tensor(inputs[1:])


def dense(result: Any) -> Any:
    return result.contiguous() if isinstance(result, Tensor) else tuple(map(Tensor.contiguous, result))


def replay(function: Primitive, grad: Any, needed: tuple[bool, ...], *inputs: Any) -> Gradients:
    """Gradients of ``function``, found by running it again under autograd."""
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A fresh node for each input keeps apart inputs that are one tensor, or that depend on each other.
        inputs = tuple(value.view_as(value) if need else value for value, need in zip(inputs, needed, strict=True))
        wanted = [value for value, need in zip(inputs, needed, strict=True) if need]
        outputs = function(*inputs)
        pairs = [(outputs, grad)] if isinstance(outputs, Tensor) else zip(outputs, grad, strict=True)
        reached = [pair for pair in pairs if pair[0].requires_grad]  # an index or a switch has no gradient
        if not reached:
            return (None,) * len(needed)
        outputs, grad = [output for output, _ in reached], [own for _, own in reached]
        found = iter(torch.autograd.grad(outputs, wanted, grad, create_graph=keep_graph, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)
