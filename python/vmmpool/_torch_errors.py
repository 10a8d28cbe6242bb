"""An error that needs PyTorch's classes. It has a module of its own so that another process can unpickle it."""

import torch

from ._library import Error


class OutOfMemoryError(Error, torch.OutOfMemoryError):  # type: ignore[misc]
    """A wake has found too little device memory."""
