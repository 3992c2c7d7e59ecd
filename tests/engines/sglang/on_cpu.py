"""Starts SGLang's server on a CPU, with none of its compiled kernels. It takes the server's own arguments.

SGLang's worker processes import this file again, and so get the same stand-ins. Those move KV between SGLang's own
pools, and correct one fault of its attention. Its scheduler, its radix tree, its host pools and its calls to a storage
backend are the real ones.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

import torch
import transformers.utils

NOT_INSTALLED = ("sgl_kernel", "torchvision", "soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Placeholder(type):
    """A name from a package that is not installed. SGLang may import it and derive from it, but not call it."""

    def __getattr__(cls, name):
        return placeholder(cls.__name__, name)

    def __call__(cls, *arguments, **options):
        raise NotImplementedError(f"{cls.__name__} is not installed")


def placeholder(owner, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Placeholder(f"{owner}.{name}", (), {})


class PlaceholderImporter:
    def find_spec(self, name, path, target=None):
        is_ours = any(name == package or name.startswith(f"{package}.") for package in NOT_INSTALLED)
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: placeholder(module.__name__, name)


def finished(*arguments, **options):
    """An event or a stream. On a CPU, a copy has ended when it returns."""
    waits = dict.fromkeys(("record", "wait", "synchronize", "wait_event", "wait_stream"), lambda *arguments: None)
    return SimpleNamespace(query=lambda: True, elapsed_time=lambda other: 0.001, **waits)


def install_stand_ins():
    transformers.utils.is_torchvision_available()  # It caches its answer, which must be the true one.
    sys.meta_path.insert(0, PlaceholderImporter())
    torch.cpu.Event = torch.cpu.Stream = torch.cpu.current_stream = finished
    zeros = torch.zeros
    torch.zeros = lambda *arguments, pin_memory=False, **options: zeros(*arguments, **options)

    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *arguments, **options: None
    mha.transfer_kv_direct = between_layer_first_pools
    mha.transfer_kv_per_layer_direct_pf_lf = from_page_first_pool
    mha.transfer_kv_all_layer_direct_lf_pf = to_page_first_pool

    from sglang.srt.layers.attention import torch_native_backend

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        read_windows_from_their_own_slots(torch_native_backend, name)


def read_windows_from_their_own_slots(module, name):
    """SGLang's attention for CPUs writes a sliding window's KV to the window's slots, but reads it from the numbers of
    the full pool. The two agree only until a window is restored, from any storage backend."""
    attend = getattr(module.TorchNativeAttnBackend, name)

    def corrected(self, query, output, keys, values, slots, *arguments, **options):
        if options.get("sliding_window_size") is not None:
            slots = self.runner_ids.ids_in(module.IdSpaceKind.SLIDING_WINDOW, slots.flatten().long()).view(slots.shape)
        return attend(self, query, output, keys, values, slots, *arguments, **options)

    setattr(module.TorchNativeAttnBackend, name, corrected)


def between_layer_first_pools(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for number, layer in enumerate(src_layers):
        dst_layers[number].index_copy_(0, dst_indices, layer.index_select(0, src_indices))


def from_page_first_pool(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    """The host has the dimensions page, layer and token, for K and for V."""
    pages, tokens = src_indices // page_size, src_indices % page_size
    for number, host in enumerate(src_ptrs):
        dst_ptrs[number].index_copy_(0, dst_indices, host[pages, layer_id, tokens])


def to_page_first_pool(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """The device has a tensor for each layer of K, and then for each of V."""
    pages, tokens = dst_indices // page_size, dst_indices % page_size
    layers = iter(src_ptrs)
    for host in dst_ptrs:
        for layer in range(host.shape[1]):
            host[pages, layer, tokens] = next(layers)[src_indices]


if __name__ in ("__main__", "__mp_main__"):
    install_stand_ins()
if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))
