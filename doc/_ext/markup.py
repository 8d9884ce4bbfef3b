"""What the extensions share to write reStructuredText into doc/_generated."""

from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "doc" / "_generated"


def title(text: str, underline: str) -> str:
    return f"{text}\n{underline * len(text)}\n\n"


def list_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [".. list-table::", "   :header-rows: 1", "   :class: compact", ""]
    for first, *rest in (heading, *rows):
        lines += [f"   * - {first}", *(f"     - {cell}" for cell in rest)]
    return "\n".join(lines) + "\n\n"


def write(name: str, text: str) -> None:
    """Leave an unchanged file alone, so that Sphinx does not read its page again."""
    path = GENERATED / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")
