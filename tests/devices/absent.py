"""Accelerators that are not here: their programs run on the CPU, or are lowered and compiled and never run."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax

from exjax import backends
from exjax.runtime import loaded
from exjax.runtime.execution import tracing
from exjax.runtime.execution.code import Code
from exjax.runtime.execution.executable import Executable
from exjax_kernels import features, jax_private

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
    # To lower `eig`, JAX asks cuSOLVER for its version.
    mock.patch("jax._src.lax.linalg.cuda_versions", cusolver_get_version=lambda: 11705).start()
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices


class Built(NamedTuple):
    """A function's StableHLO, and what XLA made of that if it was compiled."""

    text: str
    compiled: jax.stages.Compiled | None


class Accelerator(NamedTuple):
    name: str
    platform: str
    compiles: bool = False

    def devices(self, count):
        """For a mesh. To lower for a platform, any devices will do."""
        return h100s(count) if self.compiles else jax.devices("cpu")[:count]

    def build(self, function, *arrays, **options):
        """It reads only the arrays' types, and their places on a mesh. `options` are those of `jax.jit`."""
        with with_cudnn():
            return self._built(self._lower(jax.jit(function, **options), arrays))

    @contextlib.contextmanager
    def building(self, runs=False):
        """Gives a list, to which `compile` and `Generator` add each function that they would compile.

        With `runs` they compile it for the CPU too. Without, only `warm_up` and `prepare` can be called.
        """
        built, compile, lower, calls = [], tracing.Compiler.compile, jax_private.lower, {}

        def note(jitted, arrays):
            lowered = lower(jitted, arrays) if runs else self._lower(jitted, arrays, x64=True)
            calls[lowered] = jitted, arrays
            return lowered

        def build(compiler, lowered, may_loop=False, **conventions):
            own = self._lower(*calls[lowered], x64=True) if runs else lowered
            built.append(self._built(own, tracing._xla_options(compiler._graph, self._backend, may_loop)))
            return compile(compiler, lowered, may_loop, **conventions) if runs else Executable(Code(None), memory=0)

        with (
            lowered_for(self._backend),
            with_cudnn(),
            mock.patch.object(jax_private, "lower", note),
            mock.patch.object(tracing.Compiler, "compile", build),
        ):
            yield built

    @property
    def _backend(self):
        return "gpu" if self.platform == "cuda" else self.platform

    def _lower(self, jitted, arrays, x64=False):
        def abstract(array):
            sharding = getattr(array, "sharding", None)
            if not isinstance(sharding, jax.sharding.NamedSharding):
                sharding = jax.sharding.SingleDeviceSharding(self.devices(1)[0])
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        with jax.enable_x64(x64 or jax.config.jax_enable_x64):
            return jitted.trace(*jax.tree.map(abstract, arrays)).lower(lowering_platforms=(self.platform,))

    def _built(self, lowered, options=None):
        return Built(lowered.as_text(), lowered.compile(options) if self.compiles else None)


H100 = Accelerator("H100", "cuda", compiles=True)
# These need no plugin.
GPU, TPU = Accelerator("GPU", "cuda"), Accelerator("TPU", "tpu")
