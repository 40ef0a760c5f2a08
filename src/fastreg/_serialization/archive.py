"""The file: a NumPy .npz archive of arrays, with a JSON header that describes them."""

import io
import json
import os
import shutil
import stat
import uuid
import zipfile
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._serialization.codec import Decoder, Encoder, UnknownContentError
from fastreg._serialization.migrations import get_format_version

FORMAT = "fastreg"

_HEADER = "header"
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_CONTENT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def save(model: Any, path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write a fitted model to one file, which this and every later release can load.

    The file holds the model's parameters and statistical state. It holds no code, and no training
    rows except for :class:`Loess`.

    Parameters
    ----------
    model : fitted estimator or Moments
        One of fastreg's own.
    path : str, path or binary file
        The name is used as it is; ``.npz`` is the usual suffix. A file of that name is replaced
        only once the new one is complete. An open file need not be seekable, and must be empty,
        because a file holds one model.
    """
    encoder = Encoder()
    header = {
        "format": FORMAT,
        "version": get_format_version(),
        "written_by": version("fastreg"),
        "model": encoder.encode_model(model),
    }
    text = json.dumps(header, allow_nan=False, separators=(",", ":"))
    arrays: dict[str, Any] = {_HEADER: np.frombuffer(text.encode(), np.uint8), **encoder.arrays}
    if not isinstance(path, str | os.PathLike):
        _write_stream(path, arrays)
        return
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)!r} is not a regular file, so save will not replace it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory {str(target.parent)!r} does not exist.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _count_existing_bytes(file: IO[bytes]) -> int:
    if file.seekable() and (position := file.tell()):
        return position
    # A compressed stream counts its position from where it was opened, also in append mode.
    with suppress(AttributeError, OSError):  # no file descriptor
        status = os.fstat(file.fileno())
        return status.st_size if stat.S_ISREG(status.st_mode) else 0
    return 0


def _write_stream(file: IO[bytes], arrays: dict[str, Any]) -> None:
    if byte_count := _count_existing_bytes(file):
        raise ValueError(
            f"path is an open file that already holds {byte_count:,} bytes, but a model must be "
            "the file's only content. Pass a new file, or one opened with mode 'wb'."
        )
    # zipfile seeks back to update headers, which append mode and compressed streams do not allow.
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    file.write(buffer.getvalue())
    file.flush()


def load(path: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Read a model that :func:`save` wrote. Nothing in the file is run.

    Parameters
    ----------
    path : str, path or binary file
        A file from this release or an earlier one. An open file is read to its end, and need not
        be seekable.

    Raises
    ------
    ValueError
        If the file is damaged, is not fastreg's, or needs a newer release.
    """
    if isinstance(path, str | os.PathLike):
        with Path(path).open("rb") as file:
            return _load_file(file, repr(os.fspath(path)))
    return _load_file(path, "The file")


def _load_file(file: IO[bytes], name: str) -> Any:
    header, arrays = _read_archive(file, name)
    upgrade_hint = (
        f"It was written by fastreg {header.get('written_by')}, and this is "
        f"{version('fastreg')}. Upgrade fastreg."
    )
    if header["version"] > get_format_version():
        raise ValueError(f"{name} has the newer format version {header['version']}. {upgrade_hint}")
    try:
        return Decoder(arrays, header["version"]).decode_model(header["model"])
    except UnknownContentError as error:
        raise ValueError(
            f"{name} has {error}, which this release does not know. {upgrade_hint}"
        ) from None
    except _CONTENT_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged: {cause}.") from error


def _read_archive(file: IO[bytes], name: str) -> tuple[dict[str, Any], dict[str, Array]]:
    format_error = ValueError(f"{name} is not a file that fastreg.save wrote.")
    start = file.read(2)
    if not b"PK".startswith(start):
        raise format_error
    try:
        with zipfile.ZipFile(io.BytesIO(start + file.read())) as archive:
            members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            header, arrays = None, {}
            if _HEADER in members:
                header = _parse_header(_read_array(archive, members.pop(_HEADER)))
            if header and header["version"] <= get_format_version():
                size = sum(entry.file_size for entry in members.values())
                require_memory(size / 8, f"Loading {name}", "Use a larger machine.")
                arrays = {key: _read_array(archive, entry) for key, entry in members.items()}
    except (*_ARCHIVE_ERRORS, *_CONTENT_ERRORS, OSError) as error:
        raise ValueError(f"{name} is truncated or damaged: {error}.") from error
    if header is None:
        raise format_error
    return header, arrays


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    # The checksum is tested at a member's end, so read to there before trusting its description.
    with archive.open(entry) as member:
        while member.read(1 << 20):
            pass
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _parse_header(text: Array) -> dict[str, Any] | None:
    """The header, or None if it is not in fastreg's format."""
    try:
        header = json.loads(text.tobytes())
    except ValueError:
        return None
    has_format = isinstance(header, dict) and header.get("format") == FORMAT
    has_version = has_format and isinstance(header.get("version"), int) and header["version"] >= 1
    return header if has_version else None
