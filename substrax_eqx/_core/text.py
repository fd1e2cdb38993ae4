"""Tables and labelled lists as plain text.

`rich` lays them out. It is slow to import, so it is loaded on first use, and it is given only
`Text` objects, so nothing that a user named is read as markup.
"""

import io
from collections.abc import Sequence

_GAP = 2
_NARROWEST = 3  # The indent of a wrapped line, and one wide character.
_GLUE = "\ue000"  # A space at which no line breaks. `_printable` escapes any that a user wrote.


def table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int | None = None) -> str:
    """Aligned columns under a ruled header. To fit `width`, the cells of the widest ones wrap."""
    from rich.cells import cell_len

    cells = [list(map(_printable, row)) for row in (header, *rows)]
    widths = [max(1, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    if width is not None:
        room = width - _GAP * (len(widths) - 1)
        while sum(widths) > room and max(widths) > _NARROWEST:
            widths[widths.index(max(widths))] -= 1
    cells.insert(1, ["-" * size for size in widths])
    wrapped = [list(map(_wrapped, row, widths)) for row in cells]
    return _columns(wrapped, [size + _GAP for size in widths])


def labelled(label: str, items: Sequence[str], indent: int, width: int) -> str:
    """`label`, then from column `indent` the items, with commas. Without items, it is empty.

    Lines break between items, never inside one that fits a line.
    """
    from rich.cells import cell_len

    if not items:
        return ""
    room = width - indent
    words = []
    for item in map(_printable, items):
        if cell_len(item) < room:
            item = item.replace(" ", _GLUE)
        words.append(item)
    return _columns([[label, ", ".join(words)]], [indent, room]).replace(_GLUE, " ")


def _wrapped(cell: str, width: int) -> str:
    """Breaks after a space or a dot, and indents. `rich` alone would cut a path inside a name."""
    from rich.cells import cell_len, chop_cells

    lines = []
    while cell_len(cell) > width:
        end = len(chop_cells(cell, width)[0])
        last_break = max(cell.rfind(" ", 2, end + 1), cell.rfind(".", 2, end))
        if last_break >= 0:
            end = last_break + 1
        lines.append(cell[:end].rstrip())
        cell = " " + cell[end:]
    return "\n".join([*lines, cell])


def _columns(rows: Sequence[Sequence[str]], widths: Sequence[int]) -> str:
    """The cells side by side, as the same text in a terminal, a notebook or a file."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table.grid(*(Column(width=width, overflow="fold") for width in widths))
    for row in rows:
        grid.add_row(*map(Text, row))
    # With a height too, the terminal's own size plays no part.
    console = Console(
        file=io.StringIO(), width=sum(widths), height=1, force_jupyter=False, legacy_windows=False
    )
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def _printable(text: str) -> str:
    """A name may hold a line break, or an escape that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
