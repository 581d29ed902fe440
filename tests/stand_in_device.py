"""A torch device whose tensors lie in CPU memory, and which refuses what CUDA refuses: mixed devices and `.numpy()`.

It shows our own logic, and nothing of CUDA's kernels. Registering it changes torch for the whole process.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
_TRANSFERS = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)  # these take indices from the CPU


class StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values = values
        return tensor

    def tolist(self):
        return self.values.tolist()

    def __repr__(self):
        return f"StandIn({self.values})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function.overloadpacket is aten.to:  # in inference mode it arrives whole, with its device in any place
            return function.decompose(*args, **kwargs)
        operands = [args[0], *args[2:]] if function in _INDEXING else [*args, *kwargs.values()]
        if function not in _TRANSFERS and any(map(_is_on_cpu, operands)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
        stays = torch.device(kwargs.pop("device", None) or DEVICE).type != "cpu"
        with torch.inference_mode(False), torch.no_grad():
            values = _unwrapped(args)
            if function is aten.histc.default:  # only CUDA counts integers
                values[0] = values[0].float()
            result = function(*values, **{name: _unwrapped(value) for name, value in kwargs.items()})
            if function._schema.is_mutable:
                return kwargs.get("out", args[0])
            return _wrapped(result) if stays else result


def _is_on_cpu(operand):
    if isinstance(operand, list | tuple):
        return any(map(_is_on_cpu, operand))
    return type(operand) is torch.Tensor and operand.dim() > 0


def _unwrapped(value):
    if isinstance(value, list | tuple):
        return [*map(_unwrapped, value)]
    return value.values if isinstance(value, StandIn) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrapped, value))
    return StandIn(value) if isinstance(value, torch.Tensor) else value


def _factory(function):
    def make(*args, **kwargs):
        with torch.inference_mode(False):
            return StandIn(function(*args, **kwargs | {"device": "cpu", "pin_memory": False}))

    return make


def _copy(source, target, non_blocking=False):
    _unwrapped(target).copy_(_unwrapped(source))
    return target


_library = torch.library.Library("aten", "IMPL")
for _function in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    _library.impl(_function, _factory(_function), "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
