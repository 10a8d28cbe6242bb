"""Data-parallel training on video. DDP inspects its hook's annotations, so here they are not postponed."""

import torch
import torch.distributed as dist
from job import Job, join_fake_group, update
from torch import Tensor, nn
from torch.nn import functional

RANKS = 8


def reduce_in_bf16(stream: torch.cuda.Stream, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    halved = gradients.bfloat16().div_(RANKS)
    reduced = torch.futures.Future(devices=[gradients.device])
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        dist.all_reduce(halved)
        halved.record_stream(stream)
        reduced.set_result(halved.float())
    return reduced


def video_ddp(job: Job) -> None:
    """A 3D convolutional network as one of 8 ranks of real DDP, on a fake process group: bf16 autocast and SGD.
    Each step draws 8 to 32 frames and a side of 112 to 224, and the batch grows as the clips shrink. A second stream
    uploads, resizes and normalizes the next batch. A hook reduces each bucket in bf16 on a third. DDP keeps its first
    buckets, as with `find_unused_parameters`.
    """
    classes = 700
    join_fake_group(RANKS)

    def factored(inputs: int, outputs: int, stride: tuple[int, int]) -> list[nn.Module]:
        in_time, in_space = stride
        return [
            nn.Conv3d(inputs, 2 * outputs, (1, 3, 3), (1, in_space, in_space), (0, 1, 1), bias=False),
            nn.GroupNorm(16, 2 * outputs),
            nn.ReLU(inplace=True),
            nn.Conv3d(2 * outputs, outputs, (3, 1, 1), (in_time, 1, 1), (1, 0, 0), bias=False),
            nn.GroupNorm(16, outputs),
            nn.ReLU(inplace=True),
        ]

    def load() -> tuple[Tensor, Tensor]:
        frames, side = job.random.choice([8, 16, 32]), job.random.choice([112, 144, 176, 224])
        count = 18 * 32 * 224**2 // (frames * side**2)
        decoded = torch.empty(
            count * frames, 3, side * 8 // 7, int(side * job.random.uniform(1.2, 2)), dtype=torch.uint8
        )
        with torch.cuda.stream(loader):
            pictures = decoded.cuda(non_blocking=True).float()
            pictures = functional.interpolate(pictures, (side, side), mode="bilinear").sub_(115).div_(58)
            clips = pictures.unflatten(0, (count, frames)).transpose(1, 2).contiguous()
            return clips, torch.zeros(count, dtype=torch.long).cuda(non_blocking=True)

    with torch.device("cuda"):
        layers, width = factored(3, 64, (1, 2)), 64
        for outputs, depth, in_time in [(128, 2, 1), (256, 3, 2), (512, 4, 2), (1024, 2, 2)]:
            for index in range(depth):
                layers += factored(width, outputs, (1, 1) if index else (in_time, 2))
                width = outputs
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, classes))
    # DDP would otherwise compare shapes and reorder its buckets through the device, from which only zeros come back.
    model = nn.parallel.DistributedDataParallel(network, init_sync=False, find_unused_parameters=True)
    loader = torch.cuda.Stream()
    model.register_comm_hook(torch.cuda.Stream(), reduce_in_bf16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    upcoming = load()
    for step in range(1, 33):
        job.step()
        torch.cuda.current_stream().wait_stream(loader)
        clips, labels = upcoming
        clips.record_stream(torch.cuda.current_stream())
        labels.record_stream(torch.cuda.current_stream())
        upcoming = load()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(clips), labels)
        update(loss, optimizer)
        if step % 4 == 0:
            loss.item()
            job.waited()
