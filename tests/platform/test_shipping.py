import io
import subprocess
import sys
import zipfile

from sparktf._platform import shipping


def test_an_editable_package_goes_with_its_data_and_an_installed_one_stays(tmp_path, monkeypatch):
    """An editable install is a folder outside site-packages that Python finds all the same."""
    package = tmp_path / "src/features"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "words.txt").write_text("a b c")
    (package / ".env").write_text("private")
    (package / "inner/later.py").write_text(
        "import pkgutil; WORDS = pkgutil.get_data('features', 'words.txt')"
    )
    (package / "inner/__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path / "src")
    monkeypatch.setitem(sys.modules, "features", __import__("features"))
    archive = zipfile.ZipFile(io.BytesIO(shipping.user_modules()))
    assert not [name for name in archive.namelist() if name.startswith("numpy") or ".env" in name]
    archive.extractall(tmp_path / "worker")
    code = "from features.inner import later; print(later.WORDS.decode())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "worker")
    assert printed == b"a b c\n"
