"""How a trace's events become spans. The events are made up, so nothing here is timed."""

from types import SimpleNamespace

from exjax.diagnostics.profiling import Instruction, spans_of


def start(name, second):
    return SimpleNamespace(name=name, start_ns=second * 1e9, duration_ns=1e9, stats=[("hlo_op", name)])


def end(name, second):
    return SimpleNamespace(name=f"end: {name}", start_ns=second * 1e9, stats=[])


def test_an_operation_is_over_once_its_result_is_used():
    sources = {"gelu": [], "beside": [], "dot": ["gelu"], "unmarked": ["dot"], "last": ["unmarked"]}
    events = [start("gelu", 0), start("beside", 1), start("dot", 2), end("beside", 5), end("dot", 9), end("gelu", 10)]
    instructions = {name: Instruction(None, read) for name, read in sources.items()}
    spans = spans_of([*events, start("unmarked", 11), start("last", 20)], instructions)
    assert {span.operation: span.seconds for span in spans} == {
        "gelu": 2,
        "beside": 4,
        "dot": 7,
        "unmarked": 1,
        "last": 1,
    }
