"""Tensors that may be sharded. FSDP2 cuts them by rows, as `torch.chunk` does."""

from collections.abc import Iterable, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


def is_cut_by_rows(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and tuple(tensor.placements) == (Shard(0),)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of it, as a plain tensor on the same memory."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor


def own_rows(mesh: DeviceMesh, rows: int) -> range:
    """The rows that this rank has of a tensor with so many."""
    place = mesh.get_coordinate()
    assert place is not None
    count, first = Shard.local_shard_size_and_offset(rows, mesh.size(), place[0])
    return range(int(first), int(first + count))


def from_rows(rows: torch.Tensor, mesh: DeviceMesh, shape: Sequence[int]) -> DTensor:
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def cut_like(whole: object, like: object) -> object:
    """`whole`, sharded as `like` is, if that is a sharded tensor of its shape."""
    if isinstance(like, DTensor) and isinstance(whole, torch.Tensor) and whole.shape == like.shape:
        rows = own_rows(like.device_mesh, len(like))
        return from_rows(whole[rows.start : rows.stop].clone(), like.device_mesh, like.shape)
    return whole


def identity(tensor: torch.Tensor) -> object:
    """It is equal for tied tensors, on every rank alike."""
    if isinstance(tensor, DTensor):  # a rank may have no rows, and so no address
        return local(tensor).untyped_storage()._cdata, tensor.dtype, tensor.shape
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def all_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        return True
    # The sum is one quick pass, but may overflow.
    return bool(tensor.detach().sum().isfinite() or tensor.isfinite().all())


def storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The addresses of the memory that they are views of."""
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return {local(tensor).untyped_storage().data_ptr() for tensor in dense}
