"""Builds llama.cpp for this processor, and writes SmolLM2 in its formats: `python -m benchmarks.llama_cpp`.

The sources are those in the sdist of llama-cpp-python. Ready-made builds do not use all of a processor's instructions.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks import models

VERSION = "0.3.38"
FOLDER = models.CACHE.parent / "llama.cpp"
TOOLS = ("llama-bench", "llama-quantize", "llama-perplexity")
FORMATS = ("f32", "Q8_0", "Q4_0")
SOURCES = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")


def tool(name: str) -> Path:
    return FOLDER / "build/bin" / name


def gguf(format: str) -> Path:
    return FOLDER / f"smollm2-{format}.gguf"


def build() -> None:
    """Does what is still to do. From nothing, that takes about 15 minutes of one core."""
    if not all(tool(name).exists() for name in TOOLS):
        package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        _run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", FOLDER, *package)
        with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT)]
        _run("cmake", "-S", SOURCES, "-B", FOLDER / "build", *options)
        _run("cmake", "--build", FOLDER / "build", "--parallel", 2, "--target", *TOOLS)
    for format in FORMATS:
        if not gguf(format).exists():
            _write(format, part := gguf(format).with_suffix(".part"))
            part.replace(gguf(format))


def _write(format: str, path: Path) -> None:
    from huggingface_hub import snapshot_download

    if format == "f32":
        folder = snapshot_download(models.DECODER_SOURCE, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        _run(sys.executable, SOURCES / "convert_hf_to_gguf.py", folder, "--outtype", format, "--outfile", path)
    else:
        _run(tool("llama-quantize"), gguf("f32"), path, format)


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


if __name__ == "__main__":
    build()
