"""All the private names that exjax uses of torch, transformers and ExecuTorch, for which there is no public one.

Each is looked up when it is used, so importing this module imports none of them. If one is missing, the error names
the versions that work. Use them as `torch_private.tree_map(...)`, with the names on the left of the tables below.
"""

import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from exjax_ir.errors import UnsupportedError

_VERSIONS = {"torch": "2.9 to 2.14", "transformers": "5.17 to 5.27", "executorch": "1.4"}

# Functions, classes and modules, each as "module:attribute".
_NAMES = {
    # Nested containers
    "keystr": "torch.utils._pytree:keystr",
    "pytree_nodes": "torch.utils._pytree:SUPPORTED_NODES",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_leaves_with_path": "torch.utils._pytree:tree_leaves_with_path",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Ops
    "EdgeOpOverload": "executorch.exir.dialects.edge._ops:EdgeOpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "assert_async": "torch:_assert_async",
    "custom_ops": "torch._library.custom_ops:OPDEFS",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "pack_int4": "torch:ops.aten._convert_weight_to_int4pack",
    "pack_int4_for_cpu": "torch:ops.aten._convert_weight_to_int4pack_for_cpu",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed:quantized_decomposed_lib",
    "schemas_of": "torch:_C._jit_get_schemas_for_operator",
    "to_copy": "torch:ops.aten._to_copy.default",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    # Tracing
    "FakeTensor": "torch._subclasses:FakeTensor",
    "disable_inference_mode_for_fake_prop": "torch._subclasses.meta_utils:disable_inference_mode_for_fake_prop",
    "export_make_fx": "torch.export._trace:make_fx",
    "export_tracing": "torch.export._trace:",
    "get_proxy_slot": "torch.fx.experimental.proxy_tensor:get_proxy_slot",
    "is_under_transform": "torch:_C._are_functorch_transforms_active",
    "set_grad_enabled": "torch:_C._set_grad_enabled",
    "switches_gradients": "torch._export.passes.replace_set_grad_with_hop_pass:_is_set_grad_enabled_sub_mod",
    "trace_function": "torch.fx.experimental.proxy_tensor:PreDispatchTorchFunctionMode.__torch_function__",
    # Autograd
    "FunctionBase": "torch.autograd.function:_SingleLevelFunction",
    "function_apply": "torch.autograd.function:_SingleLevelFunction.apply",
    "module_hook_class": "torch.nn.modules.module:BackwardHook",
    "module_hooks": "torch.nn:Module._get_backward_hooks",
    "module_pre_hooks": "torch.nn:Module._get_backward_pre_hooks",
    "register_node_hook": "torch.autograd:Function._register_hook",
    # Dynamo, which reads the bodies of branches and loops
    "dynamo_call_apply": "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
    "proxy_args_kwargs": "torch._dynamo.utils:proxy_args_kwargs",
    "trampoline_apply": "torch._dynamo.variables.misc:produce_trampoline_autograd_apply",
    "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
    # Serializing a graph
    "EnumEncoder": "torch._export.serde.serialize:EnumEncoder",
    "GraphModuleSerializer": "torch._export.serde.serialize:GraphModuleSerializer",
    "SerializeError": "torch._export.serde.serialize:SerializeError",
    "dataclass_to_dict": "torch._export.serde.serialize:_dataclass_to_dict",
    "dtype_codes": "torch._export.serde.serialize:_TORCH_TO_SERIALIZE_DTYPE",
    "serialize_range_constraints": "torch._export.serde.serialize:serialize_range_constraints",
    # Loading a checkpoint
    "finalize_loading": "transformers:PreTrainedModel._finalize_model_loading",
    "float32_modules": "transformers:PreTrainedModel._get_dtype_plan",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(_NAMES[name])
    except (ImportError, AttributeError) as error:
        raise _missing(_NAMES[name].replace(":", ".")) from error


def patched(name: str, replacement: Any) -> AbstractContextManager[Any]:
    """For the time of a `with` block, torch has `replacement` in the place of one of the names."""
    from unittest import mock  # which is slow to import, and not needed to run a file

    __getattr__(name)
    module, _, path = _NAMES[name].partition(":")
    owner, _, attribute = path.rpartition(".")
    return mock.patch.object(pkgutil.resolve_name(f"{module}:{owner}"), attribute, replacement)


def _missing(path: str) -> UnsupportedError:
    from importlib import metadata

    library = path.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", None) or metadata.version(library)
    return UnsupportedError(
        f"exjax needs {path}, which {library} {version} does not have. It works with {library} {_VERSIONS[library]}; "
        "install one of those, or a newer exjax"
    )


def _attribute(path: str) -> Callable[[Any], Any]:
    """Reads the attribute that ends `path` from an object."""
    name = path.rpartition(".")[2]

    def read(item: Any) -> Any:
        try:
            return getattr(item, name)
        except AttributeError as error:
            raise _missing(path) from error

    return read


tensor_hooks = _attribute("torch.Tensor._backward_hooks")
accumulation_hooks = _attribute("torch.Tensor._post_accumulate_grad_hooks")
write_count = _attribute("torch.Tensor._version")
node_input_types = _attribute("torch.autograd.graph.Node._input_metadata")
op_schema = _attribute("torch._ops.OpOverload._schema")
custom_op_backward = _attribute("torch.library.CustomOpDef._backward_fn")
custom_op_setup_context = _attribute("torch.library.CustomOpDef._setup_context_fn")
aten_of_edge_op = _attribute("executorch.exir.dialects.edge._ops.EdgeOpOverload._op")
optional_weights = _attribute("transformers.PreTrainedModel._keys_to_ignore_on_load_missing")


def _set(item: Any, path: str, value: Any) -> None:
    """An attribute that has been renamed could be set all the same, to no effect."""
    _attribute(path)(item)
    setattr(item, path.rpartition(".")[2], value)


def share_children(module: Any, source: Any) -> None:
    """Give `module` the very submodules, parameters and buffers of `source`, under the same names."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = _attribute(f"torch.nn.Module.{name}")(source)


def size_marks(tensor: Any) -> dict[str, Any]:
    """The attributes that `torch._dynamo.mark_dynamic` and its kin have left on a tensor."""
    return {name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo")}


def offset_in_file(storage: Any) -> int | None:
    """Where the bytes lie of a storage that `torch.load` has left on the meta device, if it says."""
    return getattr(storage, "_checkpoint_offset", None)


def is_export_wrapper(module: Any) -> bool:
    """Whether it is the module that `torch.export` puts around a model."""
    return hasattr(module, "_export_root")


def is_torchs_own(cls: type) -> bool:
    """Whether a class comes from one of torch's private packages."""
    return cls.__module__.startswith("torch._")


def guards_code(exported: Any) -> list[str]:
    """The conditions on an `ExportedProgram`'s inputs, as Python. An export by an older torch may have none."""
    return getattr(exported, "_guards_code", [])


def replace_graph(exported: Any, graph_module: Any) -> None:
    """Give an `ExportedProgram` another graph, and drop the conditions that name the inputs of its old one."""
    _set(exported, "torch.export.ExportedProgram._graph_module", graph_module)
    _set(exported, "torch.export.ExportedProgram._guards_code", [])


def choose_implementations(config: Any, attention: str, experts: str) -> None:
    """transformers' own setters refuse the models that have not declared that they can switch."""
    _set(config, "transformers.PreTrainedConfig._attn_implementation", attention)
    _set(config, "transformers.PreTrainedConfig._experts_implementation", experts)


def is_initialized(weight: Any) -> bool:
    """Whether transformers has loaded or drawn its values."""
    return getattr(weight, "_is_hf_initialized", False)


def mark_initialized(weight: Any) -> None:
    """transformers then draws no values for it."""
    weight._is_hf_initialized = True
