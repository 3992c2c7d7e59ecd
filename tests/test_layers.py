"""Imports point down, and the bucket stays in its package, and nobody reaches into the manager or under the faces."""

import ast
import inspect
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import strata_tiers
from strata_tiers.blocks.manager import BlockManager

PACKAGE = Path(strata_tiers.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"serve", "stress", "replay"},
    {"engines", "prometheus", "__init__"},
    {"slots"},
    {"cache"},
    {"backend"},
    {"upkeep"},
    {"remote"},
    {"conversations"},
    {"values"},
    {"blocks"},
    {"transfer"},
    {"tiers"},
    {"config", "errors", "identity", "layout", "results"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
UNDER_THE_FACES = {"remote", "conversations", "blocks", "transfer", "tiers"}
# What the manager takes and gives. Its callers use no other module of blocks/. Upkeep has trees of its own.
CALLERS_OF_THE_MANAGER = {"cache", "backend", "remote", "conversations", "values"}
INTERFACE = {
    "manager", "entry", "keys", "descriptions", "moves", "insertion", "promotion", "disk_jobs", "pinned_blocks",
    "interrupts", "refusals",
}  # fmt: skip
# These hold a remote tier, or work on a bucket with no cache. All others see one only through `elsewhere`.
KNOW_THE_BUCKET = {"backend", "upkeep", "remote", "cli"}
BUCKET_WORDS = re.compile(r"\b(bucket|remote)", re.IGNORECASE)
# What each package of serve/ may import of the rest of it. http/ knows a slot's request, and nothing else of slots.
WITHIN_SERVE = {
    "clients": (),
    "stores": ("clients",),
    "slots": ("clients", "stores", "tasks"),
    "page": ("clients", "models", "slots.prompts", "slots.stages", "slots.turn", "tasks"),
    "http": ("clients", "listening", "models", "page.status", "slots.turn", "tasks"),
}
SOURCES = {path.relative_to(PACKAGE).with_suffix("").parts: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def imports(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            name = resolve_name("." * node.level + (node.module or ""), ".".join(("strata_tiers", *module[:-1])))
            yield from (f"{name}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def crosses_within_serve(module, path):
    if module[0] != "serve" or module[1] not in WITHIN_SERVE or path[:1] != ["serve"]:
        return False
    return not any(".".join(path[1:]).startswith(f"{name}.") for name in (module[1], *WITHIN_SERVE[module[1]]))


def faults(module, source):
    layer = module[0]
    for package, *path in imports(module, source):
        if package == "strata_tiers" and crosses_within_serve(module, path):
            yield f"imports {'.'.join(path)}"
        if package == "strata_tiers" and path and path[0] in DEPTH:
            if DEPTH[path[0]] < DEPTH[layer]:
                yield f"imports {path[0]}, which is above it"
            if layer in ("engines", "serve") and path[0] in UNDER_THE_FACES:
                yield f"imports {path[0]}, which is under the faces"
            if layer in CALLERS_OF_THE_MANAGER and path[0] == "blocks" and path[1] not in INTERFACE:
                yield f"imports blocks.{path[1]}"
            if path[0] == "remote" and layer not in KNOW_THE_BUCKET:
                yield "imports the remote tier"
            if layer == "conversations" and path[0] == "values":
                yield "imports values, which lies beside it"
    if layer == "blocks" and BUCKET_WORDS.search(source):
        yield "speaks of the bucket"
    if layer not in ("backend", "upkeep", "stress") and re.search(r"(?<!class )\bBlockManager\(", source):
        yield "makes a manager of its own"
    for node in ast.walk(ast.parse(source)) if layer != "blocks" else ():
        if isinstance(node, ast.Attribute):
            if node.attr.startswith("_") and ast.unparse(node.value).endswith("manager"):
                yield f"uses the manager's {node.attr}"
            if layer in ("engines", "serve") and node.attr in ("_manager", "_context", "_geometry", "_gate"):
                yield f"uses a face's {node.attr}"


def test_the_layers_hold():
    assert [("/".join(module), fault) for module, source in SOURCES.items() for fault in faults(module, source)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        (("tiers", "store"), "from ..blocks.entry import Entry"),
        (("engines", "vllm", "tier"), "from ... import blocks"),
        (("engines", "vllm", "tier"), "self._cache._manager.flush()"),
        (("serve", "http", "app"), "from ..slots.slot import Slot"),
        (("serve", "stores", "rows"), "from ..http.relay import Exchange"),
        (("conversations", "live"), "from ..blocks.shared import SharedState"),
        (("conversations", "live"), "context.manager._shared.lock"),
        (("conversations", "parking"), "from ..remote.uploader import Uploader"),
        (("conversations", "parking"), "from ..values import BlobStore"),
        (("cache",), "from .remote.conversations.fetching import Fetch"),
        (("cache",), "BlockManager(config, machine)"),
        (("remote", "sending"), "from ..blocks.shared import SharedState"),
        (("remote", "sending"), "self._manager._shared.mutex"),
        (("blocks", "flusher"), "if self.remote: pass"),
    ],
)
def test_a_breach_is_caught(module, source):
    assert list(faults(module, source))


def test_few_modules_lie_loose_at_the_top():
    loose = {module[0] for module in SOURCES if len(module) == 1} - {"__init__", "__main__"}
    assert loose == {"backend", "cache", "slots", "errors", "identity", "layout", "prometheus", "results"}


def test_each_package_has_its_tests_under_the_same_name():
    packages = {module[0] for module in SOURCES if len(module) > 1}
    assert [name for name in packages if not list((Path(__file__).parent / name).rglob("test_*.py"))] == []


def test_the_manager_has_no_public_field(start):
    assert [name for name in vars(start().manager) if not name.startswith("_")] == []
    assert not any(member.fset for _, member in inspect.getmembers(BlockManager, lambda each: type(each) is property))
