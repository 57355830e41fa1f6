"""Generate the references of settings, diagnostics and the API, so that none can drift from the source."""

import ast
import importlib
import inspect
import pkgutil
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import dcelib
from dcelib import Settings

PLACEHOLDER = "…"  # a value that is known only at run time
# Documented as commands, as notebooks, or through the names that `dcelib` exports.
INTERNAL_PACKAGES = ("cli", "comparison", "pipeline", "roi")


@dataclass(frozen=True)
class DiagnosticCall:
    code: str
    message: str
    settings: tuple[str, ...]
    severity: str


def write_reference(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    pages = {"settings": render_settings(), "diagnostics": render_diagnostics(), **render_api()}
    for name, text in pages.items():
        (directory / f"{name}.md").write_text(text, "utf-8")


def render_settings() -> str:
    groups = defaultdict(list)
    for name, field in Settings.model_fields.items():
        limits = [
            f"{symbol} {getattr(limit, key):g}"
            for limit in field.metadata
            for key, symbol in {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}.items()
            if hasattr(limit, key)
        ]
        default = "" if field.default is None else f"`{field.default}`"
        cells = [default, Settings.get_unit(name), ", ".join(limits), escape_markdown(field.description)]
        groups[Settings.get_group(name)].append(f"| `{name}` | {' | '.join(cells)} |")
    lines = [
        "# Settings\n",
        "Each is a keyword of `Analysis`, a key of `settings.yaml`, a notebook parameter and a cohort",
        "column. On the command line `tr_ms` is `--tr-ms`. Without a default, the value is read from the",
        "files, estimated or assumed, and the report says which.",
    ]
    for group, rows in groups.items():
        lines += [
            f"\n## {group}\n",
            "| Setting | Default | Unit | Range | Meaning |",
            "|---" * 5 + "|",
            *rows,
        ]
    return "\n".join(lines) + "\n"


def render_diagnostics() -> str:
    calls_by_code = defaultdict(list)
    for path in sorted(Path(dcelib.__file__).parent.rglob("*.py")):
        for call in find_diagnostic_calls(path.read_text("utf-8")):
            calls_by_code[call.code].append(call)
    lines = [
        "# Diagnostics\n",
        "`summary.json` lists a run's diagnostics, and a cohort can be filtered by their codes. An *error*",
        "means that a stage could not run, a *warning* that the answer may be affected, and *info* is for",
        f"the record. `{PLACEHOLDER}` stands for a value from your scan.",
    ]
    for code, calls in sorted(calls_by_code.items()):
        severities = " or ".join(sorted({call.severity for call in calls}))
        settings = ", ".join(dict.fromkeys(f"`{name}`" for call in calls for name in call.settings))
        lines += [f"\n## {code}\n", f"*{severities}*" + (f"; settings: {settings}" if settings else "")]
        lines += [f"\n> {escape_markdown(text)}" for text in dict.fromkeys(call.message for call in calls)]
    return "\n".join(lines) + "\n"


def find_diagnostic_calls(source: str) -> Iterator[DiagnosticCall]:
    """Yield each `Diagnostic("code", ...)` in `source`. Calls that restore a stored one are skipped."""
    nodes = list(ast.walk(ast.parse(source)))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]

    def resolve_name(node: ast.expr) -> ast.expr:
        """Follow a variable to its latest assignment in its function, or at module level."""
        if not isinstance(node, ast.Name):
            return node
        start = min((f.lineno for f in functions if f.lineno <= node.lineno <= f.end_lineno), default=0)
        candidates = [
            item
            for item in assignments
            if ast.unparse(item.targets[0]) == node.id
            and item.end_lineno < node.lineno
            and (item.lineno >= start or item.col_offset == 0)
        ]
        return max(candidates, key=lambda item: item.lineno).value if candidates else node

    def render_text(node: ast.expr) -> str:
        match resolve_name(node):
            case ast.Constant(value=str(text)):
                return text
            case ast.JoinedStr(values=parts):
                return "".join(map(render_text, parts))
            case ast.FormattedValue(value=value, format_spec=None):
                return render_text(value)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return render_text(left) + render_text(right)
            case ast.IfExp(body=body, orelse=alternative):
                options = dict.fromkeys([render_text(body), render_text(alternative)])
                return f"[{' / '.join(filter(None, options))}]" if len(options) > 1 else next(iter(options))
        return PLACEHOLDER

    def list_strings(node: ast.expr | None) -> list[str]:
        match node and resolve_name(node):
            case ast.Constant(value=str(text)):
                return [text]
            case ast.Tuple(elts=items):
                return [text for item in items for text in list_strings(item)]
            case ast.IfExp(body=body, orelse=alternative):
                return list_strings(body) + list_strings(alternative)
        return []

    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Diagnostic":
            arguments = dict(zip(("code", "message", "settings", "severity"), node.args))
            arguments |= {keyword.arg: keyword.value for keyword in node.keywords}
            for code in list_strings(arguments.get("code")):
                for severity in list_strings(arguments.get("severity")) or ["warning"]:
                    message = re.sub(f"{PLACEHOLDER}+", PLACEHOLDER, render_text(arguments["message"]))
                    yield DiagnosticCall(
                        code, message, tuple(list_strings(arguments.get("settings"))), severity
                    )


def render_api() -> dict[str, str]:
    """Return a page for each public top-level module. An object appears on the first page only."""
    pages, documented = {}, set()
    for module in [dcelib, *import_public_submodules(dcelib)]:
        directives = []
        for name, item in list_public_objects(module):
            if not (inspect.isclass(item) or inspect.isfunction(item)) or item in documented:
                continue
            documented.add(item)
            if inspect.isfunction(item):
                directives.append(f".. autofunction:: {name}\n")
            else:
                options = "   :members:\n" + "   :inherited-members:\n" * (item is dcelib.Analysis)
                directives.append(f".. autoclass:: {name}\n{options}")
        if directives:
            summary = escape_markdown(module.__doc__.partition("\n")[0])
            body = "\n".join(directives)
            pages[module.__name__] = f"# {module.__name__}\n\n{summary}\n\n```{{eval-rst}}\n{body}```\n"
    return pages | {"api": "# API\n\n```{toctree}\n:maxdepth: 1\n\n" + "\n".join(pages) + "\n```\n"}


def import_public_submodules(package: ModuleType) -> Iterator[ModuleType]:
    for _, name, _ in pkgutil.iter_modules(package.__path__):
        if not name.startswith("_") and name not in INTERNAL_PACKAGES:
            yield importlib.import_module(f"{package.__name__}.{name}")


def list_public_objects(module: ModuleType) -> list[tuple[str, object]]:
    """Return `__all__` by qualified name or, without it, what the module or its submodules define."""
    if hasattr(module, "__all__"):
        names = module.__all__
    elif hasattr(module, "__path__"):
        return [entry for child in import_public_submodules(module) for entry in list_public_objects(child)]
    else:
        members = vars(module).items()
        names = [name for name, item in members if getattr(item, "__module__", None) == module.__name__]
    return [(f"{module.__name__}.{name}", getattr(module, name)) for name in names if name[0] != "_"]


def escape_markdown(text: str) -> str:
    return re.sub(r"([*<>|\[\]])", r"\\\1", text)
