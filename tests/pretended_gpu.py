"""A ``cuda:0`` that is a set of storages on the CPU, to find mixed devices where there is no GPU.

It knows where each tensor would be, and nothing of CUDA's kernels, its memory or its generator.
"""

from contextlib import contextmanager
from weakref import WeakSet

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

GPU = torch.device("cuda:0")
# Their result is where their first argument is, and the others may be on the CPU.
LED_BY_THE_FIRST = {"__getitem__", "copy_", "view_as", "expand_as", "new_tensor", "__set__"}
LED_BY_THE_FIRST |= {"_has_compatible_shallow_copy_type", "tensor_split"}
_resident = WeakSet()


def tensors_in(*trees):
    return [leaf for leaf in tree_flatten(trees)[0] if isinstance(leaf, Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_resident(tensor):
    return storage_of(tensor) in _resident


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(func.__self__, "__name__", "")
            return answers[asked] if asked in answers and is_resident(args[0]) else func(*args)
        if name in ("backward", "grad") and is_resident(tensors_in(args)[0]):
            with AllResident():
                return func(*args, **kwargs)
        given = tensors_in(args, kwargs)
        resident = self._ends_on_gpu(name, args, kwargs, given)
        if any(map(names_gpu, [*args, *kwargs.values()])):
            args, kwargs = tree_map(lambda x: "cpu" if names_gpu(x) else x, (args, kwargs))
        found = args[0] if name == "cuda" else func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "as_tensor") and given:
            found = found if is_resident(found) == resident else found.clone()
        if resident:
            held = {storage_of(tensor) for tensor in given}
            _resident.update({storage_of(tensor) for tensor in tensors_in(found)} - held)
        return found

    def _ends_on_gpu(self, name, args, kwargs, given):
        places = [is_resident(tensor) for tensor in given]
        if name in ("cpu", "cuda"):
            return name == "cuda"
        named = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
        if device := next((x for x in named if isinstance(x, str | torch.device)), None):
            return names_gpu(device)
        if name == "to":
            return places[-1]
        if name == "numpy" and places[0]:
            raise TypeError("A tensor on the GPU cannot become an array.")
        if name == "__setitem__":  # Indices may be on the CPU, and so may what fills a slice.
            given = [args[0], *tensors_in(args[2])] if tensors_in(args[1]) else [args[0]]
        if name in ("__getitem__", "__setitem__") and not places[0]:
            given = [args[0], *tensors_in(args[1]), *given]
        elif name in LED_BY_THE_FIRST:
            return places[0]
        if len({is_resident(tensor) for tensor in given if tensor.ndim}) > 1:
            raise RuntimeError(f"{name} got tensors on the GPU and on the CPU.")
        return any(places)


class AllResident(TorchDispatchMode):
    """For a backward pass, whose operations no function mode sees."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = func(*args, **(kwargs or {}))
        held = {storage_of(tensor) for tensor in tensors_in(args, kwargs)}
        _resident.update({storage_of(tensor) for tensor in tensors_in(found)} - held)
        return found


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


@contextmanager
def pretended_gpu():
    """It exists in this thread alone, so give builds ``workers=1``."""
    import torch._dynamo  # It inspects torch as optimizers import it, and must find it unpatched.

    answers = {"current_device": 0, "device_count": 1, "get_device_name": "pretended"}
    answers |= {"mem_get_info": (2**32, 2**32), "memory_reserved": 0, "memory_allocated": 0}
    answers |= {"synchronize": None}
    with pytest.MonkeyPatch.context() as patch, Placement():
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(torch.cuda, "default_generators", [torch.default_generator])
        patch.setattr(torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state())
        patch.setattr(torch.cuda, "set_rng_state", lambda state, *_: torch.set_rng_state(state))
        patch.setattr(torch, "Generator", Generator)
        yield
