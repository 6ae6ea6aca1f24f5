"""Tables as lines for a terminal, for every command that prints one."""

import io
from collections.abc import Collection, Sequence

from dask_rig.errors import printable

_UNBOUNDED_WIDTH = 100_000


def table_lines(
    columns: Sequence[str],
    rows: Sequence[Sequence[str]],
    numbers: Collection[str] = (),
    width: int | None = None,
) -> list[str]:
    """The columns in `numbers` are aligned right. Cells fold to fit a `width`."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right" if column in numbers else "left", overflow="fold")
    # A worker's name must not be able to move the cursor, nor be read as markup.
    texts = [[printable(cell, keep="") for cell in row] for row in rows]
    if width is None:
        # Nothing folds, so one tall row looks the same, and rich draws it several times as fast.
        texts = [["\n".join(column) for column in zip(*texts, strict=True)]]
    for row in texts:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    settings = {"color_system": None, "force_terminal": False, "force_jupyter": False}
    Console(file=output, width=width or _UNBOUNDED_WIDTH, **settings).print(table)  # type: ignore[arg-type]
    return [line.rstrip() for line in output.getvalue().removesuffix("\n").split("\n")]
