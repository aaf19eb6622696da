"""Tensors that may be sharded. FSDP2 cuts them by rows, as `torch.chunk` does."""

import torch
from torch.distributed.tensor import DTensor, Shard


def is_cut_by_rows(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and tuple(tensor.placements) == (Shard(0),)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of it, as a plain tensor on the same memory."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: DTensor) -> range:
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    each = -(-rows // mesh.size())
    return range(rows)[each * mesh.get_local_rank() :][:each]


def from_rows(rows: torch.Tensor, like: DTensor) -> DTensor:
    return DTensor.from_local(
        rows.to(like.device),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )


def cut_like(whole: object, like: object) -> object:
    """`whole`, sharded as `like` is, if that is a sharded tensor of its shape."""
    if isinstance(like, DTensor) and isinstance(whole, torch.Tensor) and whole.shape == like.shape:
        rows = own_rows(like)
        return from_rows(whole[rows.start : rows.stop].clone(), like)
    return whole


def identity(tensor: torch.Tensor) -> object:
    """It is equal for tied tensors, on every rank alike."""
    if isinstance(tensor, DTensor):  # a rank may have no rows, and so no address
        return local(tensor).untyped_storage()._cdata, tensor.dtype, tensor.shape
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
