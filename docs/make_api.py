"""Print the API reference, from the docstrings. `make docs` stores it as docs/api.md."""

import enum
import inspect
import re
import textwrap
from collections.abc import Iterator

import jaxkde as jk

MODULES = (jk, jk.criteria, jk.theory, jk.plot, jk.sklearn, jk.kernels, jk.engines)
# Users call the constructors in these modules. Other classes are built by factory functions.
CONSTRUCTOR_MODULES = ("jaxkde.sklearn", "jaxkde.engines", "jaxkde.theory")
# Only JAX and the factory functions call these methods.
INTERNAL_METHODS = ("tree_flatten", "tree_unflatten")
SECTION_HEADER = re.compile(r"^(Args|Returns|Raises|Attributes|Example):\n", re.MULTILINE)


def format_signature(function) -> str:
    """Format the parameters of `function`, without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def escape_pipes(text: str) -> str:
    """Escape `|` outside code spans, where Markdown would read it as a table delimiter."""
    return re.sub(r"(`[^`]*`)|\|", lambda match: match[1] or r"\|", text)


def render_section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title == "Returns":
        return f"**Returns:** {escape_pipes(body)}"
    items = re.sub(r"^([\w*][\w*, .]*):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE)
    items = re.sub(r"^ {4}", "  ", items, flags=re.MULTILINE)
    return f"**{title}:**\n\n{escape_pipes(items)}"


def render_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""
    summary, *sections = SECTION_HEADER.split(docstring)
    rendered = map(render_section, sections[::2], sections[1::2])
    return "\n\n".join([escape_pipes(summary.strip()), *rendered])


def list_members(cls: type) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each public method and property that jaxkde defines."""
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        is_public = name == "__call__" or not (name.startswith("_") or name in INTERNAL_METHODS)
        module_name = getattr(function, "__module__", None) or ""
        if is_public and inspect.isroutine(function) and module_name.startswith("jaxkde"):
            yield name, member


def list_public_objects(module) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each export of `module` and of its members, except modules."""
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name[0].isupper())):
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield name, value
        if inspect.isclass(value):
            for member_name, member in list_members(value):
                if not is_documented_by_base(value, member_name):
                    yield f"{name}.{member_name}", member


def is_documented_by_base(cls: type, member_name: str) -> bool:
    """Return whether the member belongs to the `Engine` interface, which has its own entries."""
    base = jk.engines.Engine
    return cls is not base and issubclass(cls, base) and member_name in vars(base)


def render_entry(name: str, value) -> str:
    if isinstance(value, jk.kernels.Kernel):
        exponent = getattr(value, "exponent", None)
        profile = "exp(-u² / 2)" if exponent is None else f"(1 - u²)^{exponent} for u² ≤ 1"
        return f"### `{name}`\n\nThe built-in `Kernel` that is proportional to {profile}."
    has_signature = inspect.isroutine(value) or (
        inspect.isclass(value)
        and value.__module__.startswith(CONSTRUCTOR_MODULES)
        and not (inspect.isabstract(value) or issubclass(value, enum.Enum))
    )
    signature = format_signature(value) if has_signature else ""
    return f"### `{name}{signature}`\n\n{render_docstring(inspect.getdoc(value) or '')}".rstrip()


def render_reference() -> str:
    parts = ["# API reference", "`make docs` writes this page from the docstrings."]
    for module in MODULES:
        parts += [f"## {module.__name__}", inspect.getdoc(module)]
        parts += [render_entry(name, value) for name, value in list_public_objects(module)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(render_reference(), end="")
