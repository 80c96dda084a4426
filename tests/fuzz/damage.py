"""Ways to damage a file: blindly, and inside a structure that stays sound, which gets past the first checks."""

import contextlib
import functools
import io
import json
import re
import struct
import sys
import zipfile
from unittest import mock

import numpy as np

from exjax.frontends.pte.container import Container
from exjax.frontends.pte.model import read_pte
from exjax.frontends.pte.tables import Table
from exjax.saving.file import checksum

INTEGERS = [0, 1, 2, 3, -1, -2, 7, 64, 255, 1000, 2**16, 2**24, 2**28, 2**31 - 1, -(2**31)]
ODD_VALUES = [
    *(None, True, False, "", "../outside", "/outside", "\x1b[2J", "\ud800", [], {}, [[]], [0] * 70),
    *(0.5, -0.0, 1e308, float("nan"), "Infinity", 2**40, 2**63, -(2**63), 10**30, "9**9**9", "Pow(Symbol('n'), 999)"),
]


def damage(reader, seed, rng):
    content = seed.read_bytes()
    if reader in ("pte", "xnnpack") and rng.random() < 0.6:
        return flatbuffer_fields(content, fields(seed)[reader], rng)
    if reader == "xnnpack":
        start, end = rng.choice(xnnpack_graphs(content))
        return content[:start] + rng.choice([in_place, flatbuffer_offset])(content[start:end], rng) + content[end:]
    structured = {"pt2": zipped_json, "pte": flatbuffer_offset, "exjax": safetensors_json}[reader]
    damaged = rng.choices([resized, in_place, structured], [1, 3, 2 if reader == "pte" else 6])[0](content, rng)
    return with_new_checksum(damaged) if reader == "exjax" and rng.random() < 0.95 else damaged


def with_new_checksum(content):
    """An .exjax file whose damage gets past the checksum of its graph, if its header is still JSON."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        return content.replace(f'"{metadata["crc32"]}"'.encode(), f'"{checksum(metadata)}"'.encode(), 1)
    return content


def resized(content, rng):
    at, length = rng.randrange(len(content)), rng.choice([1, 4, 64])
    head, tail = content[:at], content[at:]
    return rng.choice([head, head + tail[length:], head + rng.randbytes(length) + tail])


def in_place(content, rng):
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(content))
        patch = rng.choice([bytes([content[at] ^ 1 << rng.randrange(8)]), rng.randbytes(2), b"\xff" * 4, bytes(8)])
        damaged[at : at + len(patch)] = patch[: len(content) - at]
    return bytes(damaged)


def xnnpack_graphs(content):
    """Where each blob's header and flatbuffer lie."""
    starts = [match.start() - 4 for match in re.finditer(b"XH00", content)]
    return [(start, start + sum(struct.unpack_from("<II", content, start + 10))) for start in starts]


def flatbuffer_offset(content, rng):
    """Make one offset, which counts from its own place, point where another does."""
    words = struct.unpack_from(f"<{len(content) // 4}I", content)
    targets = {4 * at: 4 * at + word for at, word in enumerate(words) if word and word % 4 == 0}
    at, other = rng.choices([at for at, target in targets.items() if target < len(content)], k=2)
    return content[:at] + struct.pack("<i", targets[other] - at) + content[at + 4 :]


@functools.cache
def fields(seed):
    """(position, format) of the numbers in a .pte file and in its XNNPACK blobs, found by watching them be read."""
    found, number, items = set(), Table.number, Table.items

    def watched_number(table, field, code="I"):
        if offset := table._offset(field):
            found.add((table._buffer.data.ctypes.data + table._table.Pos + offset, code))
        return number(table, field, code)

    def watched_items(table, field, code="I"):
        if code != "B" and sys._getframe(1).f_code.co_name != "tables":  # neither text nor offsets
            array = table.array(field, code)
            found.update((array.ctypes.data + index * array.itemsize, code) for index in range(array.size))
        return items(table, field, code)

    content = np.frombuffer(seed.read_bytes(), np.uint8)
    with mock.patch.multiple(Table, number=watched_number, items=watched_items):
        read_pte(Container(content), None)
    everywhere = sorted((address - content.ctypes.data, code) for address, code in found)
    blobs = xnnpack_graphs(content.tobytes())
    return {"pte": everywhere, "xnnpack": [f for f in everywhere if any(start <= f[0] < end for start, end in blobs)]}


def flatbuffer_fields(content, fields, rng):
    damaged = bytearray(content)
    values = {field: struct.unpack_from(f"<{field[1]}", content, field[0])[0] for field in fields}
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        old, code = values[chosen := rng.choice(fields)], chosen[1]
        alike = [field for field in fields if field[1] == code]
        new = rng.choice([old + 1, old - 1, values[rng.choice(alike)], *rng.sample(INTEGERS, 2)])
        # At times every size of one value together, which keeps shapes consistent.
        for at, _ in [field for field in alike if values[field] == old] if rng.random() < 0.1 else [chosen]:
            size = struct.calcsize(f"<{code}")
            if code in "fd":
                struct.pack_into(f"<{code}", damaged, at, rng.choice([new, new, float("nan"), float("inf")]))
            else:
                damaged[at : at + size] = (new % 256**size).to_bytes(size, "little")
    return bytes(damaged)


def zipped_json(content, rng):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    names = [name for name in entries if "/data/" in name] + [name for name in entries if "/models/" in name] * 30
    name = rng.choice(names)
    if name.endswith(".json") and rng.random() < 0.9:
        entries[name] = json.dumps(tree(json.loads(entries[name]), rng)).encode()
    elif entries[name] and rng.random() < 0.9:
        entries[name] = rng.choice([resized, in_place])(entries[name], rng)
    else:
        del entries[name]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", rng.choice([zipfile.ZIP_STORED] * 9 + [zipfile.ZIP_DEFLATED])) as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data, archive.compression)
    return packed.getvalue()


def safetensors_json(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if rng.random() < 0.1:
        header = tree(header, rng)
    else:
        header["__metadata__"]["program"] = json.dumps(tree(json.loads(header["__metadata__"]["program"]), rng))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def places(value):
    """(container, key) of everything inside a JSON value."""
    found, containers = [], [value]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            found.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    return found


def tree(root, rng):
    """Change a JSON document in a few places, mostly to things that could stand there."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (everywhere := places(root)):
            break
        (container, key), kind = rng.choice(everywhere), rng.random()
        old = container[key]
        if kind < 0.1:
            del container[key]
        elif kind < 0.25:
            container[key] = copied(rng.choice(ODD_VALUES))
        elif kind < 0.35 and isinstance(container, list):
            container.insert(rng.randrange(len(container)), copied(old))
        elif kind < 0.45 and type(old) is int:  # every size of one value together, which keeps shapes consistent
            new = rng.choice(INTEGERS)
            for other, at in everywhere:
                if type(other[at]) is int and other[at] == old and (at == "as_int" or isinstance(at, int)):
                    other[at] = new
        elif kind < 0.75 and type(old) is int:
            container[key] = rng.choice([old + 1, old - 1, *rng.sample(INTEGERS, 2)])
        elif kind < 0.55 and isinstance(old, str) and old.startswith("[1, {"):  # a call structure, as JSON in JSON
            container[key] = json.dumps(tree(json.loads(old), rng))
        else:
            alike = [other[at] for other, at in everywhere if at == key and other[at] != old]
            container[key] = copied(rng.choice(alike or ODD_VALUES))
    return root


def copied(value):
    return json.loads(json.dumps(value))
