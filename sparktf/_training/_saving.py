"""Child process: the models that leave a worker: comparing their copies, and saving them.

One rank may save a model by itself, so the ranks compare when they have all returned.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import functools
import gc
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from sparktf import _context
from sparktf._compat._checking import Stock, bound_arguments, replace
from sparktf._compat._flavour import Model, flavour_name, load_flavour, plain_variables
from sparktf._compat._patches import Patch
from sparktf._models import _notes
from sparktf._models._pickling import to_bytes
from sparktf._platform import saved_files, storage
from sparktf._train_state import shards_of, state_of
from sparktf._training.workers._scope import scope
from sparktf._training.workers._shards import has_sharded_tables
from sparktf._training.workers._weights import require_no_drift
from sparktf._training.workers._workers import all_workers, from_each
from sparktf.io._schema._feature_specs import note_if_unnoted, padded_by_worker

_DEEPEST = 5  # containers around a returned model
#: The models that this rank has saved last.
saved: collections.deque[Model] = collections.deque(maxlen=8)
_frames: list[object] = []
_thread = threading.local()


def call_and_compare(function: Callable[[], object], purpose: str) -> object:
    """`purpose` is that of the first exchange, at which a rank that is still training fails."""
    try:
        value = function()
        for model in _models_in(value, _DEEPEST):
            note_if_unnoted(model)
        if all_workers().count > 1:
            _compare([*_models_in(value, _DEEPEST), *saved], purpose)
        return value
    finally:
        saved.clear()
        _frames.clear()


def call_keeping_locals(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Until the comparison, since a model that only another rank has saved would be gone here."""

    def keep(frame: object, event: str, _: object) -> None:
        if event == "call":
            sys.setprofile(None)
            _frames.append(frame)

    if sys.getprofile() is None:
        sys.setprofile(keep)
    return function(*args, **kwargs)


def _compare(models: list[Model], purpose: str) -> None:
    workers, own = all_workers(), {_key(model): model for model in models if _is_shared(model)}
    wanted = sorted({key for keys in from_each(workers, list(own), purpose) for key in keys})
    if not wanted:
        return
    if not own.keys() >= set(wanted):
        others = filter(_is_shared, filter(is_model, gc.get_objects()))
        own = {**{_key(model): model for model in others}, **own}
    held = from_each(workers, [key in own for key in wanted], "a comparison of the results")
    for key, *has in zip(wanted, *held, strict=True):
        if all(has):
            when = f"in the model {own[key].name!r}, which is returned or saved"
            require_no_drift(workers, _weights(own[key]), when, is_final=True)


def is_model(value: object) -> bool:
    flavours = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    return any(issubclass(type(value), keras.Model) for keras in flavours)


def _models_in(value: Any, depth: int) -> Iterator[Model]:
    if is_model(value):
        yield value
    elif type(value).__name__ == "History":
        yield from _models_in(value.model, 0)
    elif depth and isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(part, (float, int, str)):
                yield from _models_in(part, depth - 1)


def _weights(model: Model) -> list[Any]:
    return load_flavour(flavour_name(model) or "keras").weights(model)


def _is_shared(model: Model) -> bool:
    return scope.is_active or any(state_of(w).is_in_scope for w in _weights(model))


def _key(model: Model) -> str:
    return f"{model.name} {[tuple(weight.shape) for weight in _weights(model)]}"


def patch_saving(scratch: Path) -> None:
    def into_keras(module: ModuleType) -> None:
        replace(Patch.SAVE, module.__name__)(functools.partial(_save, scratch, "filepath"))

    replace(Patch.EXPORT)(functools.partial(_save, scratch, "export_dir"))
    for name in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(into_keras, name)


def _save(
    scratch: Path, parameter: str, stock: Stock, /, *args: object, **kwargs: object
) -> object:
    """In place of a function that saves to the path in its argument `parameter`."""
    call = bound_arguments(stock, *args, **kwargs)
    target, first = call.arguments[parameter], next(iter(call.arguments))
    if is_model(call.arguments[first]) and all_workers().count > 1:
        saved.append(call.arguments[first])
    if is_model(call.arguments[first]):
        note_if_unnoted(call.arguments[first])

    def write(path: object) -> object:
        call.arguments[parameter] = path
        if _has_parts_elsewhere(call.arguments[first]):
            # A plain copy has whole tables, and nothing that points at other processes.
            call.arguments[first] = pickle.loads(to_bytes(call.arguments[first]))
        result = stock(*call.args, **call.kwargs)
        if parameter == "export_dir" and (specs := padded_by_worker()) is not None:
            _notes.write_beside_saved_model(str(path), specs.to_json())
        return result

    if not call.arguments.get("overwrite", True):
        shared = saved_files.shared_url(target)
        if storage.exists(target) or (shared and storage.exists(shared)):
            raise FileExistsError(f"{target} exists, and overwrite=False.")
        if shared is None:
            saved_files.note(target, may_replace=False)
    return _through_private_folder(write, target, scratch)


def _has_parts_elsewhere(model: object) -> bool:
    if not hasattr(model, "compile"):
        return False
    on_servers = _context.context().role == _context.Role.CHIEF
    if on_servers or not has_sharded_tables():
        return on_servers
    return any(map(shards_of, load_flavour(flavour_name(model) or "keras").weights(model)))


def _through_private_folder(
    write: Callable[[object], object], target: object, scratch: Path
) -> object:
    """Have `write` fill a private folder, and move the finished files to `target`.

    No rank waits for another, and each finds a whole result on its own disk afterwards.
    """
    if getattr(_thread, "saving", False) or not isinstance(target, (str, os.PathLike)):
        with plain_variables():
            return write(target)
    url, shared = storage.absolute(target), saved_files.shared_url(target)
    name = url.rpartition("/")[2]
    if shared is None:
        saved_files.note(target)
    # A Keras save seeks, which mounts of object stores refuse, such as Databricks's volumes.
    with tempfile.TemporaryDirectory(prefix="saving-", dir=scratch) as folder:
        _thread.saving = True
        try:
            with plain_variables():
                result = write(os.path.join(folder, name))
        finally:
            _thread.saving = False
        made = sorted(Path(folder).rglob("*"))
        if remote := shared if storage.is_local(url) else url:
            for path in filter(Path.is_file, made):
                storage.copy(path, f"{remote.rpartition('/')[0]}/{path.relative_to(folder)}")
        if storage.is_local(url):
            # A folder of the shared file system may not be allowed on this disk.
            with contextlib.suppress(*[OSError] if shared else []):
                _move_into(Path(storage.resolve(url)[1]).parent, Path(folder), made)
    return result


def _move_into(target: Path, source: Path, made: Sequence[Path]) -> None:
    """First onto the target's disk, so that each file then appears whole."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sparktf-", dir=target) as beside:
        files = {
            path: shutil.move(path, Path(beside, str(number)), shutil.copyfile)
            for number, path in enumerate(made)
            if path.is_file()
        }
        with _locked(target):
            for path in made:
                place = target / path.relative_to(source)
                os.replace(files[path], place) if path in files else place.mkdir(exist_ok=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that the files of a SavedModel all come from one rank."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
