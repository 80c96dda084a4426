"""A decomposed export orders its checks by passing a token along. Our nodes keep their order, so the token can go."""

from exjax.frontends.pt2.serde import Json

_WITH_EFFECTS = "torch.ops.higher_order.with_effects"


def without_tokens(module: Json) -> Json:
    graph, signature = dict(module["graph"]), dict(module["signature"])
    if not any("token" in spec for spec in signature["input_specs"]):
        return module
    for arguments, specs in (("inputs", "input_specs"), ("outputs", "output_specs")):
        kept = [pair for pair in zip(graph[arguments], signature[specs], strict=True) if "token" not in pair[1]]
        graph[arguments], signature[specs] = [argument for argument, _ in kept], [spec for _, spec in kept]
    graph["nodes"] = [_unwrapped(node) if node["target"] == _WITH_EFFECTS else node for node in graph["nodes"]]
    return {**module, "graph": graph, "signature": signature}


def _unwrapped(node: Json) -> Json:
    _token, callee, *inputs = node["inputs"]
    return {**node, "target": callee["arg"]["as_operator"], "inputs": inputs, "outputs": node["outputs"][1:]}
