"""Sending less than the whole gradients, for slow links."""

from collections.abc import Mapping

import torch
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.config.settings import Config
from paceline.parallel.buckets import Bucket, group_into_buckets, sum_in_place
from paceline.parallel.gradients import Compressor
from paceline.runtime.layout import Layout
from paceline.runtime.team import Team


def compressor_for(config: Config, layout: Layout) -> Compressor | None:
    if config.gradient_compression == "no":
        return None
    if layout.degrees.splits_model or config.mixed_precision == "fp16":
        clash = "a split model" if layout.degrees.splits_model else "fp16, whose gradients are scaled"
        raise PacelineError(f"{config.sources['gradient_compression']} cannot be combined with {clash}.")
    return _sum_in_bf16 if config.gradient_compression == "bf16" else PowerSGD(config.powersgd_rank)


def _sum_in_bf16(team: Team, gradients: Mapping[int, Tensor]) -> set[int]:
    """Sum the gradients that are wider than bf16, and return their numbers."""
    wide = {number: each for number, each in gradients.items() if each.is_floating_point() and each.itemsize > 2}
    tensors = list(wide.values())
    for positions in group_into_buckets(team, tensors):
        bucket = Bucket([tensors[at] for at in positions])
        bucket.flat.copy_(sum_in_place(team, [bucket.flat.bfloat16()])[0])
        bucket.write_back()
    return set(wide)


class PowerSGD:
    """Sums each matrix as a product of two thin ones, and adds what that left out to the next gradient.

    Every step is linear in a process's part, so the result depends on the sum alone, and not on who had what.
    """

    def __init__(self, rank: int) -> None:
        self.bases: dict[int, Tensor] = {}
        """Where the last step found each gradient to lie. All processes have the same."""
        self.errors: dict[int, Tensor] = {}
        """This process's part of what is yet to be sent."""
        self._rank = rank

    def __call__(self, team: Team, gradients: Mapping[int, Tensor]) -> set[int]:
        """Sum the gradients that this makes smaller, and return their numbers."""
        matrices = {number: self._with_error(number, each) for number, each in gradients.items() if self._pays(each)}
        with torch.autocast(next(iter(gradients.values())).device.type, enabled=False):
            lefts = sum_in_place(team, [matrix @ self._basis(number, matrix) for number, matrix in matrices.items()])
            lefts = [torch.linalg.qr(each).Q for each in lefts]
            own = [matrix.T @ left for matrix, left in zip(matrices.values(), lefts, strict=True)]
            rights = sum_in_place(team, [each.clone() for each in own])
            for (number, matrix), left, part, right in zip(matrices.items(), lefts, own, rights, strict=True):
                self.errors[number] = matrix.addmm_(left, part.T, alpha=-1)
                self.bases[number] = torch.linalg.qr(right).Q  # or a gradient of zeros would leave none
                gradients[number].copy_((left @ right.T).view(gradients[number].shape))
        return set(matrices)

    def _pays(self, gradient: Tensor) -> bool:
        rows = len(gradient) if gradient.dim() > 1 and gradient.is_floating_point() else 0
        return rows > 0 and 2 * self._rank * (rows + gradient.numel() // rows) <= gradient.numel()

    def _with_error(self, number: int, gradient: Tensor) -> Tensor:
        matrix = gradient.detach().flatten(1).to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
        return matrix.add_(self.errors.pop(number).to(matrix)) if number in self.errors else matrix

    def _basis(self, number: int, matrix: Tensor) -> Tensor:
        shape = (matrix.shape[1], self._rank)
        if number in self.bases and self.bases[number].shape == shape:
            return self.bases[number].to(matrix)
        return torch.randn(shape, generator=torch.Generator().manual_seed(number), device="cpu").to(matrix)
