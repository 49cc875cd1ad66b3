"""The tables of patches and private names: they fit the installed libraries, and are complete."""

import ast
import re
import sys
import types
import warnings

import pytest

import sparktf
from sparktf._compat import _checking
from sparktf._compat._patches import Feature, Patch, Replacement
from sparktf._compat._private_names import OPTIONAL_NAMES, PRIVATE_NAMES, PrivateNames
from tests.programs import ROOT

TABLES = ("_patches.py", "_private_names.py")
SOURCES = {p: ast.parse(p.read_text()) for p in (ROOT / "sparktf").rglob("*.py")}
NODES = [
    (p, node) for p, tree in SOURCES.items() if p.name not in TABLES for node in ast.walk(tree)
]
# These belong to Python, to Spark, to Iceberg, or to a folder of Parquet files.
OF_OTHERS = re.compile(
    r"_(asdict|replace|exit|current_frames|getframe|run_exitfuncs|sparktf_\w+|j(sc|df|vm|sparkSession)|"
    r"plan|collect_as_arrow|active_spark_context|ensure_initialized|set|setDefault|resetUid|"
    r"defaultParamMap|"
    r"copyValues|paramMap|dummy|conn_info|root_directory|getOrCreate|setTaskContext|"
    r"is_running_on_worker|value|accumulatorRegistry|SUCCESS|(common_)?metadata|view|conf|pos)"
)


def private_names_in_use():
    own, used = {path.stem for path in SOURCES} | {p.parent.name for p in SOURCES}, set()
    parts = {part for _, n in NODES if isinstance(n, ast.JoinedStr) for part in n.values}
    for _, node in NODES:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
            if getattr(node.value, "id", "") == "self":
                own.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in parts:
            used.add(node.value)
    private = {name for name in used if re.fullmatch(r"_[A-Za-z]\w+", name)}
    return private, {name for name in private - own if not OF_OTHERS.fullmatch(name)}


def test_every_private_name_is_declared_and_every_declared_one_is_used():
    declared = {name for row in PRIVATE_NAMES for name in row.names.split()}
    declared |= {name for names in OPTIONAL_NAMES.values() for name in names.split()}
    private, foreign = private_names_in_use()
    assert foreign - declared == set()
    assert {name for name in declared if name.startswith("_")} - private == set()


def test_every_import_of_an_internal_module_is_declared():
    declared = {row.owner.partition(":")[0] for row in PRIVATE_NAMES}
    for path, node in NODES:
        if isinstance(node, ast.ImportFrom) and re.match(r"\w+\.(python|src)\b", node.module):
            for name in node.names:
                assert {node.module, f"{node.module}.{name.name}"} & declared, (path, name.name)


def test_every_patch_is_applied_and_nothing_is_patched_without_a_row():
    applied = {n.attr for _, n in NODES if getattr(getattr(n, "value", 0), "id", "") == "Patch"}
    assert applied == set(Patch.__members__) == {patch.name for patch in Patch}
    for path, node in NODES:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = ast.unparse(node.value)
            assert not re.match(r"(tf|keras)\b|.*(Variable|Extended|Model)$", owner) or (
                path.parent.name == "ml"
            ), (path, owner)


@pytest.mark.parametrize("library", ["tensorflow", "keras", "tf_keras"])
def test_the_installed_libraries_fit_the_tables(library):
    __import__("tensorflow"), __import__(library)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sparktf")
        for feature in Feature:
            assert _checking.check_library.__wrapped__(library, feature) is None
    found = [_checking.located(patch.value, library + end) for patch in Patch for end in ".:"]
    assert any(found)


def test_the_patches_are_few():
    assert sum(patch.value.feature == Feature.TRAINING for patch in Patch) <= 20
    assert len(Patch) <= 35


@pytest.fixture
def library(monkeypatch):
    class Model:
        def __init__(self):
            self._state = None

        def fit(self, x, epochs):
            pass

    module = types.ModuleType("library")
    module.Model, module.__version__ = Model, "3.17.1"
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def test_unknown_internals_stop_with_the_tested_versions(library, monkeypatch):
    names = [PrivateNames("library:Model", "_state _gone", "", Feature.SHARDS)]
    monkeypatch.setattr(_checking, "PRIVATE_NAMES", names)
    _checking.check_library.__wrapped__("library", Feature.TRAINING)
    with refused("library:Model has no _gone"):
        _checking.check_library.__wrapped__("library", Feature.SHARDS)
    with refused("library:gone is missing"):
        _checking.located(Replacement(Feature.TRAINING, ("library:gone",), "", ""))
    with refused("library:Model.fit does not take y"):
        _checking.located(Replacement(Feature.TRAINING, ("library:Model.fit",), "x y", ""))
    # An argument that the row does not know is passed on.
    assert _checking.located(Replacement(Feature.TRAINING, ("library:Model.fit",), "x", ""))


def refused(fact):
    return pytest.raises(sparktf.SparkTFError, match=f": {fact}.\nIt is tested on TensorFlow 2")


@pytest.mark.parametrize(("tested", "count"), [((3, 16), 1), ((3, 17), 0), ((10, 0), 0)])
def test_a_newer_library_gets_one_warning(library, monkeypatch, tested, count):
    monkeypatch.setitem(_checking.NEWEST_TESTED, "library", tested)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (_checking.check_library, _checking._warn_if_newer):
            function.cache_clear()
        for feature in (Feature.COPYING, Feature.TRAINING, Feature.TRAINING):
            _checking.check_library("library", feature)
    assert sum("library 3.17.1 is newer" in str(w.message) for w in caught) == count


def test_the_newest_tested_versions_are_those_of_the_latest_stack():
    pins = (ROOT / "constraints/latest.txt").read_text().replace("tf-keras", "tf_keras")
    for name, (major, minor) in _checking.NEWEST_TESTED.items():
        assert f"\n{name}=={major}.{minor}." in pins
