"""Rows of figures, each beside its goal."""

from benchmarks.report import markdown


def figure(result, engine, name="ms"):
    """None if the engine has none."""
    return result.get("engines", {}).get(engine, {}).get(name)


def ratio_row(title, ours, theirs, goal, at_least=False):
    wanted = f"at {'least' if at_least else 'most'} {goal}"
    if ours is None or theirs is None:
        return [title, "", wanted, "not measured"]
    ratio = ours / theirs
    is_met = ratio >= goal if at_least else ratio <= goal
    shown = f"{ours:.2f} / {theirs:.2f} = " * (theirs != 1) + f"{ratio:.2f}"
    return [title, shown, wanted, "met" if is_met else "**missed**"]


def table(title, rows):
    return markdown([title, "Measured", "Goal", ""], rows)


def closeness(result):
    return "\n".join(f"- {name}: {found['closeness']}" for name, found in sorted(result.get("engines", {}).items()))


def notes(results):
    """Why a case has no figures, and where the peer was not at its best."""
    lines = [f"- {name}, {r['status']}: {r['reason']}" for name, r in results.items() if r["reason"]]
    for name, result in results.items():
        lines += [f"- {name}: {found['note']}" for found in result.get("engines", {}).values() if found.get("note")]
    return "\n".join(lines)
