"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastreg

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
LIST_SECTIONS = {"Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns"}


def parse_sections(item: Any) -> dict[str, str]:
    """The parts of a NumPy-style docstring by heading. The opening text has the heading ""."""
    opening, *rest = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(item) or "", flags=re.M)
    parts = {"": opening} | dict(zip(rest[::2], rest[1::2], strict=True))
    return {heading: text.strip("\n") for heading, text in parts.items()}


def parse_entries(text: str) -> Iterator[tuple[str, str, str]]:
    """The (names, type, description) of each entry in a section such as Parameters."""
    for head, body in re.findall(r"^(\S.*)((?:\n(?: .*)?$)*)", text, flags=re.M):
        names, _, kind = head.partition(" : ")
        yield names, kind, " ".join(body.split())


def iter_members(cls: type) -> Iterator[tuple[str, Any, type]]:
    """The public methods and properties that fastreg gives a class, with the class that does."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        # scikit-learn writes set_fit_request and its like into each subclass.
        if re.fullmatch(r"_.*|set_\w+_request", name) or not owner.__module__.startswith("fastreg"):
            continue
        member = getattr(cls, name, None)  # None for a member that only explains its absence
        if inspect.isroutine(member) or inspect.isdatadescriptor(member):
            yield name, member, owner


def is_callable(member: Any) -> bool:
    return inspect.isfunction(member) or inspect.ismethod(member) or inspect.isclass(member)


def is_called_by_users(item: Any) -> bool:
    """Functions and estimators are. Results and warnings are made by the library."""
    return inspect.isfunction(item) or hasattr(item, "get_params")


def get_parameters(item: Any) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(item).parameters.values() if p.name != "self"]


def format_signature(name: str, item: Any) -> str:
    """The signature without annotations."""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in get_parameters(item)]
    return f"{name}{inspect.Signature(bare)}"


def format_markdown(item: Any) -> str:
    blocks = []
    for heading, text in parse_sections(item).items():
        if heading in LIST_SECTIONS:
            text = "\n".join(
                f"- `{names}`{f' ({kind})' if kind else ''}: {description}".removesuffix(": ")
                for names, kind, description in parse_entries(text)
            )
        text = re.sub(r"(^>>> .*(\n.+)*)", r"```pycon\n\1\n```", text, flags=re.M)
        blocks.append(f"**{heading}**\n\n{text}" if heading else text)
    return re.sub(r"(?<!`)``(?!`)|:(class|meth|func|attr):`", "`", "\n\n".join(blocks))


def describe_members(name: str, cls: type, described: dict[tuple[type, str], str]) -> Iterator[str]:
    """A member that several classes inherit is described under the first, then linked to."""
    shared: dict[str, list[str]] = {}
    for label, member, owner in iter_members(cls):
        first = described.setdefault((owner, label), name)
        if first != name:
            shared.setdefault(first, []).append(f"`{label}`")
        elif inspect.getdoc(member):
            heading = format_signature(label, member) if is_callable(member) else label
            yield f"### `{name}.{heading}`"
            yield format_markdown(member)
    for first, labels in shared.items():
        yield f"As in [{first}](#{first.lower()}): {', '.join(labels)}."


def render_page() -> str:
    public = {name: getattr(fastreg, name) for name in fastreg.__all__}
    blocks = [
        "# API reference",
        "`make docs` writes this page from the docstrings. Import every name from `fastreg`.",
        " · ".join(f"[{name}](#{name.lower()})" for name in public),
    ]
    described: dict[tuple[type, str], str] = {}
    for name, item in public.items():
        blocks.append(f"## {name}")
        if is_called_by_users(item):
            signature = textwrap.fill(format_signature(name, item), 96, subsequent_indent="    ")
            blocks.append(f"```text\n{signature}\n```")
        blocks.append(format_markdown(item))
        if inspect.isclass(item):
            blocks += describe_members(name, item, described)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
