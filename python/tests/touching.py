"""A mode in which PyTorch's operators touch their tensors on the stand-in, whose own kernels touch nothing."""

import torch
from support import sim
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

# These launch no kernel, though their schemas do not call them views.
NO_KERNEL = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("record_stream", "is_pinned", "is_same_size", "is_set_to", "set_", "resize_", "resize_as_"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"),
}
# These take only a shape and a type from their first argument.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"}
# The schemas of collectives do not say what they write. These write their first argument.
COLLECTIVES = {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_"}


def on_device(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [tensor for tensor in tensors if tensor.is_cuda and tensor.numel()]


class TouchingKernels(TorchDispatchMode):
    """Each operator reads its arguments, and writes its results and the arguments that it mutates.

    It does so on the current stream, so the stand-in stops the program at a race between two operators, and at an
    unmap under one. A DTensor's operator comes back here as operators on its local tensors.
    """

    def __init__(self):
        super().__init__()
        self.writers = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        # DTensor works out shapes on fake tensors, which have no memory.
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_fake or operator.is_view or torch.Tag.inplace_view in operator.tags or name in NO_KERNEL:
            return operator(*args, **kwargs)

        mutated = [args[0]] if name in COLLECTIVES else []
        for position, parameter in enumerate(operator._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                mutated.append(args[position] if position < len(args) else kwargs.get(parameter.name))
        # Before the operator, since one that ends by waiting for its stream leaves no read pending.
        for tensor in on_device((args[1:] if name in SHAPE_ONLY else args, kwargs)):
            sim.read(tensor)
        result = operator(*args, **kwargs)
        if self.is_over(name, args, kwargs):
            return result
        for tensor in on_device((mutated, result)):
            sim.write(tensor)
            self.writers.add(name)
        return result

    @staticmethod
    def is_over(name, args, kwargs):
        """A blocking copy from the host has made its own write on the stand-in, and has waited for it."""
        if name == "copy_":
            return not args[1].is_cuda and not any(args[2:])
        return name == "_to_copy" and not args[0].is_cuda and not kwargs.get("non_blocking")
