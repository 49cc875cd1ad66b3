"""Exports and Keras files appear whole, and replace nothing."""

import fsspec
import keras
import numpy as np
import pytest

import sparktf
from sparktf._platform import storage


def doubling():
    model = keras.Sequential([keras.Input([1], name="x"), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((1, 1), 2)])
    model.compile("adam", "mse")
    return model


def check_storage(root):
    sparktf.export(doubling(), f"{root}/served/1")
    sparktf.save_model(doubling(), f"{root}/m.keras")
    before = {name: file.size for name, file in storage.list_files(root).items()}
    assert "served/1/saved_model.pb" in before and not any(".partial" in name for name in before)
    for write in (sparktf.export, sparktf.save_model):
        for name in ("served/1", "served", "m.keras"):
            with pytest.raises(FileExistsError, match="is not replaced"):
                write(doubling(), f"{root}/{name}")
    assert {name: file.size for name, file in storage.list_files(root).items()} == before
    loaded = sparktf.load_model(f"{root}/m.keras")
    assert loaded(np.ones((1, 1))) == 2 and loaded.optimizer is not None
    with pytest.raises(sparktf.SparkTFError, match="is a SavedModel"):
        sparktf.load_model(f"{root}/served/1")


@pytest.fixture(params=["file", "memory"])
def root(request, tmp_path):
    yield f"{request.param}://{tmp_path}/a b"
    fsspec.filesystem("memory").store.clear()


def test_they_replace_nothing(root):
    check_storage(root)


@pytest.mark.parametrize("rival", [False, True])
def test_a_folder_appears_whole_or_not_at_all(root, tmp_path, monkeypatch, rival):
    for name in ("saved_model.pb", "variables/a", "variables/b"):
        storage.write_bytes(tmp_path / "source" / name, b"ours")
    copy, url = storage.copy, f"{root}/1"

    def interrupted(source, target):
        assert not storage.exists(f"{url}/saved_model.pb")
        if source.endswith("saved_model.pb"):
            if not rival:
                raise OSError("No space left on device")
            storage.write_bytes(f"{url}/theirs", b"")
            if root.startswith("memory"):
                raise OSError("Connection reset")
        copy(source, target)

    monkeypatch.setattr(storage, "copy", interrupted)
    with pytest.raises(OSError, match="No space|not replaced|reset"):
        storage.publish_folder(str(tmp_path / "source"), url, "saved_model.pb")
    assert list(storage.list_files(root)) == (["1/theirs"] if rival else [])
