"""The model of a run that has clamps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import nn

from mechicl.hooks import Ablator, Intervened, Intervention, hooked
from mechicl.hooks.intervened import IntervenedTransformer
from mechicl.model import Model, Transformer
from mechicl.model.edits import copy_hooks
from mechicl.tasks.layouts import Tokens
from mechicl.training.clamps import ClampEdits, Clamps


class Clamped(Intervened):
    """The clamps belong to the run, so this has the run's name and origin, and its source has none.

    With no clamps, it is such a run's model with them lifted, as its snapshots then are too.
    """

    def __init__(self, source: Model, clamps: Clamps) -> None:
        edits = ClampEdits(clamps, source)
        super().__init__(Ablator(source), Intervention(edits.sites, "zero"))
        self.clamps, self._edits = clamps, edits

    origin, name = Model.origin, Model.name  # type: ignore[override]

    @property
    def _plain_name(self) -> str:
        run = self._origin.name if self._origin else self.blueprint.kind
        return self._name or (run if self.clamps else f"{run} without its clamps")

    @contextmanager
    def _applied(self, tokens: Tokens) -> Iterator[None]:
        self._check_tokens(tokens)
        with ExitStack() as stack:
            for edits in self._edits.on(tokens):
                stack.enter_context(hooked(self.source, edits))
            stack.enter_context(hooked(self.source, self._hooked_points()))
            yield

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        return ((name, part if name else self) for name, part in super().named_parts())

    def train(self, mode: bool = True) -> "Clamped":
        self.training = self.source.train(mode).training
        return self

    def lifted(self) -> "Clamped":
        """The same weights with no clamps, which pages and tables keep apart from the run."""
        model = clamped(self.source, Clamps())
        if origin := self._origin:
            model.origin = replace(origin, interventions=(), family=f"{origin.family} lifted")
        return model

    def same_changes_on(self, other: Model) -> Model:
        other = Model.same_changes_on(self, other)
        if isinstance(other, Clamped) and not self.clamps:
            other = other.lifted()
            copy_hooks(self, other)
        for name, point in self._hooked_points().items():
            copy_hooks(point, other.part(name))
        return other


class ClampedTransformer(Clamped, IntervenedTransformer):
    """It is a Transformer too, with the same weights and `cfg`."""


def clamped(model: Model, clamps: Clamps) -> Clamped:
    return (ClampedTransformer if isinstance(model, Transformer) else Clamped)(model, clamps)
