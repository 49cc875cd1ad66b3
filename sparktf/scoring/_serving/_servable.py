"""Any process: a model as executors get it, and what it takes and gives."""

from __future__ import annotations

import io
import json
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from sparktf._platform import manifests, storage
from sparktf.errors import DataError
from sparktf.io._schema._feature_specs import FeatureSpecs

VERSION = 1
DEFAULT_OUTPUT = "prediction"
_FACTS = "sparktf-model.json"


@dataclass(frozen=True)
class ModelInput:
    """One tensor that a model takes. `dims` follow the batch dimension."""

    keys: tuple[str, ...]  # its name, and its place within a struct or a map
    dtype: str
    dims: tuple[int | None, ...] | None  # None for an unknown rank
    ragged_rank: int = 0
    guessed: bool = False  # the model did not declare `dtype`
    sparse: bool = False

    @property
    def name(self) -> str:
        return self.keys[0]

    def __str__(self) -> str:
        shape = "any shape" if self.dims is None else f"shape {(None, *self.dims)}"
        return f"{'.'.join(self.keys)!r} ({self.dtype}, {shape})"


@dataclass(frozen=True)
class Servable:
    """A zipped SavedModel, and the function in it to call."""

    archive: bytes
    endpoint: str
    inputs: tuple[ModelInput, ...]
    outputs: tuple[tuple[str, pa.DataType], ...]  # a lone output without a name has the name ""
    fixed_batch: int | None = None
    is_ordered: bool = True  # the inputs are in an order that the user chose, as a dict's are not
    trained_on: FeatureSpecs | None = None  # what a runner noted of its features

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(given.name for given in self.inputs))

    @property
    def is_named(self) -> bool:
        return bool(self.outputs[0][0])

    @property
    def result_type(self) -> pa.DataType:
        return pa.struct(self.outputs) if self.is_named else self.outputs[0][1]


def zip_files(url: str, names: Iterable[str]) -> bytes:
    """Of files below a folder."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(names):
            with storage.open_input(f"{url}/{name}") as source:
                member = zipfile.ZipInfo(name)
                member.file_size = source.size()  # which decides whether it needs ZIP64
                with archive.open(member, "w") as target:
                    shutil.copyfileobj(source, target, 8 << 20)
    return buffer.getvalue()


def member_of(archive: bytes, name: str) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return opened.read(name) if name in opened.namelist() else None


def with_members(archive: bytes, members: Mapping[str, bytes | str]) -> bytes:
    buffer = io.BytesIO(archive)
    with zipfile.ZipFile(buffer, "a") as opened:
        for name, data in members.items():
            opened.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def unzip_files(archive: bytes | memoryview, folder: str) -> None:
    with zipfile.ZipFile(pa.BufferReader(archive)) as opened:
        opened.extractall(folder)


def to_group_model(model: Servable) -> bytes:
    facts = {"version": VERSION, "guessed": any(given.guessed for given in model.inputs)}
    return with_members(model.archive, {_FACTS: json.dumps(facts)})


def has_guessed_types(data: bytes) -> bool:
    """Whether the model did not declare its inputs' types. It raises for what is no such model."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            stored = archive.read(_FACTS)
    except Exception as error:  # zipfile has many ways to say so
        raise DataError(f"A model is damaged, or is not from fit_by_group: {error}") from None
    with manifests.opened(stored, VERSION, "A model", "Train that group again.") as facts:
        return bool(facts["guessed"])
