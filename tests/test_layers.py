"""Imports point down, and nobody reaches into the block manager or under the two faces."""

import ast
import inspect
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
    {"bucket_upkeep"},
    {"slots", "keyed", "upkeep", "bucket_inventory"},
    {"cache", "inventory", "remote_values"},
    {"sessions", "shared_states"},
    {"branches"},
    {"conversations"},
    {"blocks"},
    {"transfer"},
    {"tiers"},
    {"config", "errors", "identity", "interrupts", "layout", "limits", "results", "text"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
UNDER_THE_FACES = {"conversations", "blocks", "transfer", "tiers"}
# What the manager takes and gives. Of the other modules in blocks/, only offline inspection may use any.
INTERFACE = {
    "manager",
    "entry",
    "keys",
    "descriptions",
    "moves",
    "insertion",
    "promotion",
    "disk_jobs",
    "pinned_blocks",
    "remote",
}
# What each package of serve/ may import of the rest of it. http/ knows a slot's request, and nothing else of slots.
WITHIN_SERVE = {
    "clients": (),
    "stores": ("clients",),
    "slots": ("clients", "stores", "tasks"),
    "page": ("clients", "models", "slots.turn"),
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
            if (
                layer in ("conversations", "cache", "keyed", "remote_values")
                and path[0] == "blocks"
                and path[1] not in INTERFACE
            ):
                yield f"imports blocks.{path[1]}"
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
    ],
)
def test_a_breach_is_caught(module, source):
    assert list(faults(module, source))


def test_the_manager_has_no_public_field(start):
    assert [name for name in vars(start().manager) if not name.startswith("_")] == []
    assert not any(member.fset for _, member in inspect.getmembers(BlockManager, lambda each: type(each) is property))
