"""A recipe is named stages in order, and a stage is a module from an estimate to a better one."""

from collections.abc import Callable, Hashable
from functools import partial

from torch import nn

from torchbss.chunks import Read
from torchbss.core.options import one_of
from torchbss.pipeline.state import Context, Estimate

Step = Callable[[Estimate, Context], Estimate]


class Stage(nn.Module):
    """``forward(estimate, context)`` returns the next :class:`~torchbss.Estimate`.

    Any module with such a ``forward`` is a stage. This base adds what only some need.
    """

    @property
    def takes_pieces(self) -> bool:
        """Whether it may be shown a batch a few items at a time."""
        return False

    def is_needed(self, context: Context) -> bool:
        """Whether to run it at all, given what is known."""
        return True

    def plan(self, context: Context) -> Hashable:
        """What it chooses from the length, such as a frame. Padded items run together only if their plans are equal."""
        return None

    def survey(self, read: Read, context: Context) -> tuple[Read, list[str]]:
        """Sees a long recording before it is cut: returns how to read its ``(copy, channel, sample)``, and notes."""
        return read, []

    def around(self, rest: Step, estimate: Estimate, context: Context) -> Estimate:
        """Runs this stage, then the ``rest`` of the recipe. Override it to run the rest in a way of your own."""
        return rest(self(estimate, context), context)


class Recipe(nn.ModuleDict):
    """Stages by name, which run in order. Edit it as a dictionary, or pass it to a separator as the ``method``.

    >>> import torch, torchbss
    >>> class Halve(nn.Module):
    ...     def forward(self, estimate, context):
    ...         return estimate.replace(sources=estimate.sources / 2)
    >>> layer = torchbss.Separator(16000, method="auxiva")
    >>> layer.recipe.insert("halve", Halve(), after="fit")
    >>> list(layer.recipe)
    ['fit', 'halve', 'order']
    """

    def insert(self, name: str, stage: nn.Module, after: str | None) -> None:
        """Puts a new stage after the named one, or first for None."""
        names = list(self)
        if name in names:
            raise ValueError(f"the recipe already has a stage named {name!r}")
        later = names[0 if after is None else names.index(one_of("stage", after, names)) + 1 :]
        self.update({name: stage} | {other: self.pop(other) for other in later})

    @property
    def takes_pieces(self) -> bool:
        return all(getattr(stage, "takes_pieces", False) for stage in self.values())

    def plan(self, context: Context) -> Hashable:
        return tuple(_hook(stage, "plan")(context) for stage in self.values())

    def survey(self, read: Read, context: Context) -> tuple[Read, list[str]]:
        notes: list[str] = []
        for stage in self.values():
            if isinstance(stage, Stage):
                read, own = stage.survey(read, context)
                notes += own
        return read, notes

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        rest: Step = lambda estimate, context: estimate  # noqa: E731
        for stage in reversed(list(self.values())):
            if _hook(stage, "is_needed")(context):
                rest = partial(_hook(stage, "around"), rest)
        return rest(estimate, context)


def _hook(stage: nn.Module, name: str) -> Callable:
    """A stage's own method of that name or, for a plain module, that of :class:`Stage`."""
    return partial(getattr(type(stage), name, getattr(Stage, name)), stage)
