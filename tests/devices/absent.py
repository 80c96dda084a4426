"""Accelerators that are not here: their programs run on the CPU, or are compiled for an H100 and never run."""

import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import jax

from exjax import backends
from exjax.runtime import loaded
from exjax.runtime.execution.code import Code
from exjax.runtime.execution.tracing import Compiler
from exjax_kernels import features

_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  driver_version: "13.0.0"  runtime_version: "12.9.0"  dnn_version: "9.10.0"
}
"""


def lowered_for(platform):
    """Within it, `compile` and `Generator` get the passes and kernels of that platform, and run them where they are."""

    def make_target(registry, _, *args, **options):
        return backends.make_target(registry, platform, *args, **options)

    return mock.patch.object(loaded, "make_target", make_target)


@contextlib.contextmanager
def with_cudnn():
    """Within it, cuDNN's attention is chosen and traced as on an H100. JAX would ask the library and the device."""
    answers = {
        "check_cudnn_version": lambda: 91900,
        "check_compute_capability": lambda least: float(least) <= 9,
        "is_cuda_compute_capability_equal": lambda capability: float(capability) == 9,
    }
    with (
        mock.patch.multiple("jax._src.cudnn.fused_attention_stablehlo", **answers),
        mock.patch.object(features, "compute_capability", lambda: 9.0),
    ):
        yield


@functools.cache
def h100s(count=1):
    """They need JAX's CUDA plugin and NVIDIA's assembler, but no driver. Call this before anything else uses JAX."""
    import nvidia.cuda_nvcc
    from jax.experimental import topologies

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={Path(nvidia.cuda_nvcc.__path__[0])}"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # finds the plugin
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices


def on_h100(arrays):
    """Only their shapes and dtypes."""
    sharding = jax.sharding.SingleDeviceSharding(h100s()[0])
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arrays)


def compile_for_h100(function, *arrays, **options):
    """`options` are those of `jax.jit`."""
    with with_cudnn():
        return jax.jit(function, **options).lower(*on_h100(arrays)).compile()


@contextlib.contextmanager
def compiling_for_h100():
    """Gives a list, to which `warm_up` and a generator's `prepare` add what they compile. None of it can be called."""
    compiled, lower = [], Compiler.lower

    def lower_for_h100(compiler, *args):
        compiler._abstract = on_h100(compiler._abstract)
        return lower(compiler, *args)

    def keep(compiler, lowered, executable):
        compiled.append(executable)
        return Code(executable)

    with lowered_for("gpu"), with_cudnn(), mock.patch.multiple(Compiler, lower=lower_for_h100, _code=keep):
        yield compiled
