"""torch.compile that is trusted only after it has agreed with the plain function."""

import logging
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Fused bf16 kernels round differently from eager ones; a wrong kernel is off by far more than this.
VALUE_TOLERANCE = 0.05
GRADIENT_TOLERANCE = 0.3

log = logging.getLogger(__name__)


class CheckedCompile(Generic[Arguments, Result]):
    """Runs a side-effect-free function compiled, unless its first call fails or disagrees.

    `probe` picks from the result a tensor that varies smoothly with rounding: region order does not.
    With `parameters`, the probe's gradient is compared too, which also compiles the backward pass.
    """

    def __init__(
        self,
        function: Callable[Arguments, Result],
        probe: Callable[[Result], Tensor],
        parameters: Sequence[Tensor] = (),
        *,
        enabled: bool,
    ) -> None:
        self._plain = function
        self._probe = probe
        self._parameters = list(parameters)
        self._chosen: Callable[Arguments, Result] | None = None if enabled else function

    @property
    def is_compiled(self) -> bool:
        return self._chosen is not None and self._chosen is not self._plain

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._chosen is None:
            expected = self._evidence(self._plain(*args, **kwargs))
            try:
                compiled = torch.compile(self._plain)
                found = self._evidence(compiled(*args, **kwargs))
                for ours, theirs, tolerance in zip(
                    found, expected, (VALUE_TOLERANCE, GRADIENT_TOLERANCE), strict=False
                ):
                    if not (ours - theirs).norm() <= tolerance * theirs.norm():
                        raise ArithmeticError("its results differ from the plain step's")
                self._chosen = compiled
            except Exception as error:  # A missing toolchain or a compiler fault must not end the run.
                log.warning("Not using the compiled step: %s", error)
                self._chosen = self._plain
        return self._chosen(*args, **kwargs)

    def _evidence(self, result: Result) -> list[Tensor]:
        value = self._probe(result).float()
        if not (self._parameters and value.requires_grad):
            return [value.detach()]
        gradients = torch.autograd.grad(value.square().sum(), self._parameters, materialize_grads=True)
        return [value.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
