"""Fitting a cloud of points that grows."""

from __future__ import annotations

import torch
from job import Job, update
from torch import Tensor
from torch.nn import functional


def points_densify(job: Job) -> None:
    """Fits a cloud of points to views, as Gaussian splatting does: from 1 million points with 59 values each,
    in fp32 with Adam. Every tenth step adds up to 18% more, and makes the weights and Adam's state anew.
    """
    points = [torch.randn(1_000_000, size, device="cuda", requires_grad=True) for size in (3, 3, 4, 1, 48)]
    optimizer = torch.optim.Adam(points)

    def render(visible: Tensor, pixels: int) -> Tensor:
        place, scale, turn, opacity, harmonics = (values.index_select(0, visible) for values in points)
        shape = functional.normalize(turn)[:, :3, None] * scale.exp()[:, None, :]
        colour = (harmonics.view(-1, 3, 16) * place.sum(1).view(-1, 1, 1)).sum(2)
        splats = (shape * colour[:, None]).sum(2) * opacity.sigmoid()
        hits = visible.new_zeros(int(len(visible) * job.random.uniform(3, 12)))
        return splats.new_zeros(pixels, 3).index_add(0, hits, splats.index_select(0, hits))

    def extended(values: Tensor, count: int) -> Tensor:
        return torch.cat([values.detach(), values.new_zeros(count, values.shape[1])])

    for step in range(1, 251):
        job.step()
        visible = torch.zeros(int(len(points[0]) * job.random.uniform(0.2, 0.9)), dtype=torch.long, device="cuda")
        photo = torch.empty(job.random.choice([1280 * 720, 1600 * 1066, 1920 * 1080]), 3, device="cuda")
        loss = functional.l1_loss(render(visible, len(photo)), photo)
        update(loss, optimizer)
        if step % 10 == 0:
            loss.item()
            job.waited()
            count = int(len(points[0]) * job.random.uniform(0.02, 0.18))
            for index, values in enumerate(points):
                state = optimizer.state.pop(values)
                points[index] = extended(values, count).requires_grad_()
                state.update({name: extended(state[name], count) for name in ("exp_avg", "exp_avg_sq")})
                optimizer.state[points[index]] = state
            optimizer.param_groups[0]["params"] = list(points)
            del values
