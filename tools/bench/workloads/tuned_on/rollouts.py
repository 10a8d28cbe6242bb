"""Reinforcement learning from pixels."""

from __future__ import annotations

import torch
from job import Job, update
from torch import Tensor, nn


def rollouts_ppo(job: Job) -> None:
    """PPO from pixels, in fp32 with Adam. A step plays 256 to 768 episodes side by side for at most 48 moves, and
    keeps every move's frames, actions and values on the device. It then joins them, and trains for two epochs in
    four minibatches each. There is no game: the script draws the number of episodes and when each ends, and they
    last longer as training goes on. Every third step adds a copy of the policy to those that are kept.
    """
    actions = 18
    with torch.device("cuda"):
        policy = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions + 1)),
        )
    optimizer = torch.optim.Adam(policy.parameters())

    def judge(frames: Tensor) -> tuple[Tensor, Tensor]:
        outputs = policy(frames.float().div_(255))
        return outputs[:, :actions].log_softmax(1), outputs[:, actions]

    def play(episodes: int, chance_to_end: float) -> list[Tensor]:
        moves: list[tuple[Tensor, ...]] = []
        while episodes and len(moves) < 48:
            frames = torch.empty(episodes, 4, 84, 84, dtype=torch.uint8).cuda(non_blocking=True)
            log_chances, values = judge(frames)
            chosen = (log_chances - torch.empty_like(log_chances).exponential_().log_()).argmax(1, keepdim=True)
            chosen.cpu()
            job.waited()
            returns = torch.zeros(episodes).cuda(non_blocking=True)
            moves.append((frames, chosen, log_chances.gather(1, chosen), returns - values, returns))
            episodes = sum(job.random.random() > chance_to_end for _ in range(episodes))
        return [torch.cat(field) for field in zip(*moves, strict=True)]

    def loss_of(frames: Tensor, chosen: Tensor, played: Tensor, advantages: Tensor, returns: Tensor) -> Tensor:
        log_chances, values = judge(frames)
        ratio = (log_chances.gather(1, chosen) - played)[:, 0].exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        entropy = -(log_chances.exp() * log_chances).sum(1)
        return ((values - returns).square() / 2 - gain - entropy / 100).mean()

    def learn(experience: list[Tensor]) -> None:
        for _ in range(2):
            for picked in torch.rand(len(experience[0]), device="cuda").argsort().chunk(4):
                loss = loss_of(*(field[picked] for field in experience))
                update(loss, optimizer)
        loss.item()
        job.waited()

    earlier_policies = []
    for step in range(1, 12):
        job.step()
        with torch.no_grad():
            experience = play(job.random.randint(256, 768), 0.12 / step)
        learn(experience)
        del experience
        if step % 3 == 1:
            earlier_policies.append([weight.detach().clone() for weight in policy.parameters()])
