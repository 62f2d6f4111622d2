"""Saved results that are reused only while they are whole, and their inputs and code unchanged."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mechicl import plugins
from mechicl.files import checksum, write_atomically

_PACKAGES = ("mechicl", "mechicl.probes", "mechicl.experiments")


@cache
def _own_code() -> str:
    roots = (Path(spec.origin or "").parent for spec in map(find_spec, _PACKAGES) if spec)
    files = {path.resolve() for root in roots for path in root.rglob("*")}
    sources = (path for path in files if path.suffix in (".py", ".csv", ".toml"))
    return checksum(sorted(checksum(path.read_bytes()) for path in sources))


def digest(inputs: object, with_plugins: bool = True) -> str:
    """Of `inputs`, with mechicl's code and that of the users' files which are loaded."""
    users_code = sorted(checksum(path.read_bytes()) for path in plugins.LOADED if with_plugins)
    return checksum([inputs, _own_code(), users_code])


def is_current(path: Path, made_from: str) -> bool:
    stamp = path.with_suffix(".inputs")
    if not (path.is_file() and stamp.is_file()):
        return False
    return stamp.read_bytes() == (made_from + checksum(path.read_bytes())).encode()


def write_stamped(path: Path, content: str, made_from: str) -> None:
    write_atomically(path, content)
    write_atomically(path.with_suffix(".inputs"), made_from + checksum(content.encode()))
