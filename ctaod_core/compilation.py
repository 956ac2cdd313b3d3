"""torch.compile that is trusted only after it has agreed with the plain function."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Fused bf16 kernels round differently from eager ones; a wrong kernel is off by far more than this.
VALUE_TOLERANCE = 0.05
GRADIENT_TOLERANCE = 0.3

log = logging.getLogger(__name__)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Each is a result, and perhaps a gradient or an update."""
    compared = zip(found, expected, (VALUE_TOLERANCE, GRADIENT_TOLERANCE), strict=False)
    return all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs, tolerance in compared)


class CheckedCompile[**Arguments, Result]:
    """Runs a pure function of tensors compiled, until the first call with some shapes fails or disagrees.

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
        self.is_compiled = enabled
        self._compiled: Callable[Arguments, Result] | None = None
        self._checked: set[object] = set()

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self.is_compiled:
            # Another shape or gradient mode may get another graph.
            signature = torch.is_grad_enabled(), *(tensor.shape for tensor in tree_leaves((args, kwargs)))
            if signature not in self._checked:
                self._checked.add(signature)
                self.is_compiled = self._agrees(*args, **kwargs)
        return (self._compiled if self._compiled and self.is_compiled else self._plain)(*args, **kwargs)

    def _agrees(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> bool:
        expected = self._evidence(self._plain(*args, **kwargs))
        try:
            self._compiled = self._compiled or torch.compile(self._plain)
            found = self._evidence(self._compiled(*args, **kwargs))
            if not agree(found, expected):
                raise ArithmeticError("its results differ from the plain step's")
        except Exception as error:  # A missing toolchain or a compiler fault must not end the run.
            log.warning("Not using the compiled step: %s", error)
            return False
        return True

    def _evidence(self, result: Result) -> list[Tensor]:
        value = self._probe(result).float()
        if not (self._parameters and value.requires_grad):
            return [value.detach()]
        gradients = torch.autograd.grad(value.square().sum(), self._parameters, materialize_grads=True)
        return [value.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
