"""A solver of flows on a mesh that refines itself."""

from __future__ import annotations

import torch
from job import Job
from torch import Tensor
from torch.nn import functional

FIELDS, BASE_SIDE, STEPS = 5, 256, 20
TIME_STEP, VISCOSITY = 0.1, 0.01


def rate_of_change(patch: Tensor) -> Tensor:
    """Central differences of each field's flux. The first three fields are the velocity."""
    padded = functional.pad(patch, (1,) * 6, "replicate")
    rate = torch.zeros_like(patch)
    for axis in range(3):
        line = padded[(slice(None), *(slice(None) if other == axis else slice(1, -1) for other in range(3)))]
        left, right = (line.narrow(axis + 1, start, patch.shape[axis + 1] + 1) for start in (0, 1))
        flux = (left * left[axis]).addcmul_(right, right[axis]).div_(2).sub_(right - left, alpha=VISCOSITY)
        rate -= flux.diff(dim=axis + 1)
    return rate


def advance(patch: Tensor, time: float) -> Tensor:
    """A step of the midpoint rule."""
    return patch.add(rate_of_change(patch.add(rate_of_change(patch), alpha=time / 2)), alpha=time)


def covered(coarse: Tensor, sides: list[int]) -> Tensor:
    """The cells under a fine patch of these sides. Position does not affect memory, so all start at the corner."""
    return coarse[(slice(None), *(slice(side // 2) for side in sides))]


class Mesh:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._base = torch.zeros(FIELDS, *(BASE_SIDE,) * 3, dtype=torch.float64, device="cuda")
        self._patches: list[Tensor] = []
        self._output = torch.cuda.Stream()

    def regrid(self, count: int) -> None:
        """Lays out `count` patches. The old ones stay until all of the new ones are filled."""
        self._base[3].diff().abs_().gt(0.1).cpu()
        self._job.waited()
        random = self._job.random
        patches = [patch for patch in self._patches if random.random() < 0.4][:count]
        while len(patches) < count:
            sides = [8 * random.randint(6, 40) for _ in range(3)]
            patches.append(functional.interpolate(covered(self._base, sides)[None], sides, mode="trilinear")[0])
        self._patches = patches

    def step(self) -> None:
        self._base = advance(self._base, TIME_STEP)
        for _ in range(2):
            self._patches = [advance(patch, TIME_STEP / 2) for patch in self._patches]
        for patch in self._patches:
            covered(self._base, list(patch.shape[1:])).copy_(functional.avg_pool3d(patch, 2))
        torch.stack([patch[:3].abs().max() for patch in (self._base, *self._patches)]).max().item()
        self._job.waited()

    def plot(self) -> None:
        """Sends one field of each patch to the host in fp32, while the next step runs."""
        fields = [patch[3].float() for patch in (self._base, *self._patches)]
        self._output.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._output):
            for field in fields:
                torch.empty_like(field, device="cpu").copy_(field, non_blocking=True)
                field.record_stream(self._output)


def mesh_refine(job: Job) -> None:
    """Explicit finite volumes for five fields in fp64, with adaptive mesh refinement, written here with torch's
    operators. A step advances a base grid of 256^3 cells once and each fine patch twice, and averages the patches
    back. Every second step lays the patches out anew, and every third sends a plot to the host on a second stream.
    No flow is computed, and patches exchange no borders. Their number is scripted: it rises from 3 to 14 and falls
    again. Drawn by the script: which patches a new layout keeps, and the sides of the others (48 to 320 each).
    """
    mesh = Mesh(job)
    for step in range(STEPS):
        job.step()
        if step % 2 == 0:
            mesh.regrid(14 - abs(step - 12) * 11 // 12)
        mesh.step()
        if step % 3 == 2:
            mesh.plot()
