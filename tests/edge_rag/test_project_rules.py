"""The layers' import rules, and what each command may load."""

import ast
import re
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import edge_rag

ROOT = Path(__file__).resolve().parents[2]
MAY_IMPORT = {
    "edge_rag": {"edge_rag", "index", "runtime"},
    "index": {"index", "kernels_cpu"},
    "runtime": {"runtime", "kernels_cpu"},
    "kernels_cpu": {"kernels_cpu"},
    "tui": {"tui", "public"},
}
OURS = re.compile(r"benchmarks|edge_rag(?!.kernels_cpu)")  # the compiled modules' names begin with an underscore
NEVER_FOR_GENERATE = {"huggingface_hub", "onnxruntime", "pypdfium2", "rich", "sqlite_utils", "textual", "torch"}


def imported_names(file, package=()):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def layers_imported_by(file):
    folders = file.relative_to(ROOT).parts[:-1]
    for name in imported_names(file, folders if folders[0] == "edge_rag" else ("edge_rag", *folders)):
        top, second, *_ = [*name.split("."), ""]
        if top in MAY_IMPORT and top != "edge_rag":
            yield f"{top}, not as edge_rag.{top}"
        elif top == "edge_rag":
            yield second if second in MAY_IMPORT else "public" if second in ("", *edge_rag.__all__) else "edge_rag"


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_it_may(layer):
    allowed = MAY_IMPORT[layer] | ({"public"} if layer == "edge_rag" else set())
    files = sorted((ROOT / layer).rglob("*.py"))
    strays = {(file.name, other) for file in files for other in layers_imported_by(file) if other not in allowed}
    assert files
    assert strays == ({("answer_commands.py", "tui")} if layer == "edge_rag" else set())


def test_the_servers_use_only_the_public_api():
    names = {name for file in (ROOT / "edge_rag/serving").glob("*.py") for name in imported_names(file)}
    ours = {name.split(".")[1] for name in names if name.startswith("edge_rag.")}
    assert {"Chat", "serving"} <= ours <= {*edge_rag.__all__, "serving", "__version__"}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those for the type checker alone."""
    files = {
        ".".join(("edge_rag", *file.relative_to(ROOT).with_suffix("").parts[layer == "edge_rag" :])): file
        for layer in MAY_IMPORT
        for file in (ROOT / layer).rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imported_names(file)}
        for module, file in files.items()
    }
    assert "edge_rag.paths" in graph["edge_rag.settings"]
    TopologicalSorter({module: names - {module} for module, names in graph.items()}).prepare()


def test_the_runtime_is_used_through_its_door_alone():
    door = {name.rpartition(".")[2] for name in imported_names(ROOT / "runtime/__init__.py") if "runtime" in name}
    used = set()
    for file in (ROOT / "edge_rag").rglob("*.py"):
        used |= {name for name in imported_names(file) if name.startswith("edge_rag.runtime.")}
        nodes = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Attribute))
        used |= {f"edge_rag.runtime.{node.attr}" for node in nodes if ast.unparse(node.value) == "runtime"}
    assert {name.removeprefix("edge_rag.runtime.") for name in used} <= door
    assert "Session" in door
    exec(f"from edge_rag.runtime import {', '.join(door)}")  # those that are imported on first use, too


@cache
def private_names(file):
    """Those that a module defines, and those that it takes from elsewhere but `self`."""
    defined, used = set(), {name.rpartition(".")[2] for name in imported_names(file) if OURS.match(name)}
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            used.add(node.attr)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(node.attr)
    return [{name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)} for names in (defined, used - defined)]


def test_no_module_uses_anothers_private_members():
    files = [file for folder in (*MAY_IMPORT, "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    ours = set().union(*(private_names(file)[0] for file in files))
    assert "_generator" in ours
    strays = {f"{file.name}: {name}" for file in files for name in private_names(file)[1] & ours}
    assert strays - {"compound.py: _open"} == set()  # that one is olefile's


def test_the_package_has_few_loose_modules():
    assert len([file for file in (ROOT / "edge_rag").glob("*.py") if not file.name.startswith("__")]) <= 12


def modules_loaded(run_command, *arguments):
    result = run_command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip().split(".")[0] for line in lines}


@pytest.mark.parametrize("arguments", [["--help"], ["ask", "--help"], ["ingest", "--help"]], ids=" ".join)
def test_help_imports_nothing_heavy(run_command, arguments):
    loaded = modules_loaded(run_command, *arguments)
    assert "click" in loaded
    assert not loaded & {*NEVER_FOR_GENERATE, "jinja2", "numpy", "sqlite3", "tokenizers", "tqdm", "zstandard"}


def test_generate_imports_only_what_runs_the_model(run_command, random_model):
    loaded = modules_loaded(run_command, "generate", "Hello", "--model", random_model, "--max-tokens", 1)
    assert "numpy" in loaded
    assert not loaded & NEVER_FOR_GENERATE


def test_every_public_name_exists_for_users_and_for_type_checkers():
    source = ast.parse((ROOT / "edge_rag/__init__.py").read_bytes())
    typed = {alias.asname for node in ast.walk(source) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert typed - {None} == {getattr(edge_rag, name).__name__ for name in edge_rag.__all__}


def test_the_version_is_the_projects():
    assert edge_rag.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
