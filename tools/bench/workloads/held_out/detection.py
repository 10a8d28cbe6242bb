"""Training a detector of objects on images of changing sizes."""

from __future__ import annotations

import torch
from job import Job, update
from layers import autocast, convolution, upload
from torch import Tensor, nn
from torch.nn import functional

BATCH, CLASSES, ANCHORS, WIDTH = 16, 80, 9, 256
LONGEST_SIDE, STRIDE = 1333, 32


class Normed(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    """A convolution, and a batch norm that is frozen, as it is in a pretrained backbone."""

    def __init__(self, inputs: int, outputs: int, side: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
        self.scale, self.shift = nn.Buffer(torch.ones(outputs, 1, 1)), nn.Buffer(torch.zeros(outputs, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.convolution(images)
        return hidden * self.scale.to(hidden.dtype) + self.shift.to(hidden.dtype)


class Bottleneck(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = [Normed(inputs, width, 1), nn.ReLU(True), Normed(width, width, 3, stride), nn.ReLU(True)]
        self.body = nn.Sequential(*narrow, Normed(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else Normed(inputs, 4 * width, 1, stride)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.body(hidden).add_(self.shortcut(hidden)).relu_()


class Detector(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int, width: int, depth: int, stride: int) -> nn.Module:
            rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
            return nn.Sequential(Bottleneck(inputs, width, stride), *rest)

        def head(values: int) -> nn.Module:
            tower = (part for _ in range(4) for part in (convolution(WIDTH, WIDTH), nn.ReLU(True)))
            return nn.Sequential(*tower, convolution(WIDTH, ANCHORS * values))

        self.stem = nn.Sequential(Normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), stage(64, 64, 3, 1))
        self.stem.requires_grad_(False)
        self.stages = nn.ModuleList(
            stage(2 * width, width, depth, 2) for width, depth in [(128, 4), (256, 6), (512, 3)]
        )
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, WIDTH, 1) for inputs in (2048, 1024, 512))
        self.smooth = nn.ModuleList(convolution(WIDTH, WIDTH) for _ in self.lateral)
        self.coarser = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1) for _ in range(2))
        self.classes, self.boxes = head(CLASSES), head(4)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's logits and offsets."""
        hidden, features = self.stem(images), []
        for stage in self.stages:
            hidden = stage(hidden)
            features.append(hidden)
        levels: list[Tensor] = []
        for lateral, smooth in zip(self.lateral, self.smooth, strict=True):
            across = lateral(features.pop())
            hidden = across + functional.interpolate(hidden, scale_factor=2) if levels else across
            levels.insert(0, smooth(hidden))
        for coarser in self.coarser:
            levels.append(coarser(levels[-1].relu()))

        def predict(head: nn.Module, values: int) -> Tensor:
            return torch.cat([head(level).permute(0, 2, 3, 1).reshape(len(images), -1, values) for level in levels], 1)

        return predict(self.classes, CLASSES), predict(self.boxes, 4)


def match(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's best intersection over union, and the box that has it."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    lows, highs = torch.max(boxes[:, None, :2], anchors[:, :2]), torch.min(boxes[:, None, 2:], anchors[:, 2:])
    shared = area((highs - lows).clamp_(min=0))
    areas = [area(each[:, 2:] - each[:, :2]) for each in (boxes, anchors)]
    overlaps, best = (shared / (areas[0][:, None] + areas[1] - shared)).max(0)
    return overlaps, best


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    chances, errors = logits.sigmoid(), functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    missed = chances * (1 - targets) + (1 - chances) * targets
    return (0.75 - 0.5 * targets) * errors * missed**2


def detection_train(job: Job) -> None:
    """RetinaNet on ResNet-50 with frozen batch norms, written here, in bf16 autocast with SGD, on one stream. A step
    uploads 16 images, all wide or all tall, pads them to the largest, matches each image's boxes to the anchors, and
    takes a focal loss over 80 classes. Drawn by the script: a batch's orientation and shorter side (480 to 800), each
    image's aspect ratio, with a longer side of at most 1,333, and its boxes (log-normal, median 5, at most 90). The
    anchors are allocated, and not laid out. Losses are masked, where some detectors pick out the rows that count.
    Autocast's cache of weights is off.
    """
    with torch.device("cuda"):
        model = Detector()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01, momentum=0.9)

    def load() -> Tensor:
        short, tall = job.random.randrange(480, 801, STRIDE), job.random.random() < 0.27
        images = []
        for aspect in job.random.choices([1, 1.25, 1.33, 1.5, 1.78], [5, 8, 45, 38, 4], k=BATCH):
            long = min(int(short * aspect), LONGEST_SIDE)
            images.append((upload(3, *((long, short) if tall else (short, long)), dtype=torch.uint8) - 115.0) / 58)
        sides = [-(-max(image.shape[axis] for image in images) // STRIDE) * STRIDE for axis in (1, 2)]
        batch = images[0].new_zeros(BATCH, 3, *sides)
        for padded, image in zip(batch, images, strict=True):
            padded[:, : image.shape[1], : image.shape[2]] = image
        return batch

    def assign(anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = job.draw_length(5, 1, 1, 90)
        boxes, labels = upload(count, 4, dtype=torch.float32), upload(count)
        overlaps, best = match(boxes, anchors)
        return overlaps, labels[best], boxes[best] - anchors

    def loss_of(images: Tensor) -> Tensor:
        with autocast():
            logits, offsets = model(images)
        anchors = images.new_empty(logits.shape[1], 4)
        overlaps, labels, wanted = map(torch.stack, zip(*(assign(anchors) for _ in images), strict=True))
        found, counted = (overlaps >= 0.5)[:, :, None], ((overlaps >= 0.5) | (overlaps < 0.4))[:, :, None]
        targets = images.new_zeros(logits.shape).scatter_(2, labels[:, :, None], found.float())
        classes = (focal_loss(logits.float(), targets) * counted).sum()
        return (classes + ((offsets.float() - wanted).abs() * found).sum()) / found.sum().clamp(min=1)

    for _ in range(18):
        job.step()
        loss = loss_of(load())
        update(loss, optimizer)
        loss.item()
        job.waited()
