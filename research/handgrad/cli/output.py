"""Results go to standard output, and progress to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable

from handgrad.report.document import Bullets, Code, Heading, Maths, Paragraph, Part, Table, filled
from handgrad.report.latex import plain


def print_json(document: dict[str, Any]) -> None:
    """Records in the document are printed in their stored format."""
    print(json.dumps(document, indent=2, allow_nan=False, default=_stored))


def _stored(record: Any) -> dict[str, Any]:
    from handgrad.system.storage import as_json

    return as_json(record)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def save(files: Mapping[str, bytes], folder: Path) -> None:
    from handgrad.system.folders import require_writable, write_files

    require_writable(folder)
    if earlier := write_files(files, folder):
        note(f"What these files replace has moved to {earlier}")


@contextmanager
def libraries_print_to_stderr() -> Iterator[None]:
    """Gloo and NCCL print messages on standard output, where only results may go."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def listed(heading: str, items: Sequence[str], most: int | None = None) -> list[Part]:
    shown = [*items[:most], f"And {len(items) - most:,} more."] if most and len(items) > most + 1 else items
    return [Paragraph(heading), Bullets(shown)] if items else []


def _shown(text: str) -> str:
    return plain(text) if isinstance(text, Maths) else text


def print_parts(parts: Iterable[Part]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in filled(parts):
        if isinstance(part, Table):
            _print_table(part)
        elif isinstance(part, Bullets):
            console.print(*(f"- {_shown(item)}" for item in part.items), sep="\n", soft_wrap=True)
        elif isinstance(part, Code | Paragraph | Heading):
            console.print(_shown(part.text), soft_wrap=isinstance(part, Code))
        console.print()


def rich_table(part: Table) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(part.header):
        table.add_column(name, justify="left" if index < part.text_columns else "right")
    for row in part.rows:
        table.add_row(*map(_shown, row))
    return table


def _print_table(part: Table) -> None:
    """Uses the table's full width: a terminal that wraps a line loses less than a table that cuts its numbers short."""
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    if part.caption:
        console.print(part.caption, style="bold")
    console.print(rich_table(part))


@contextmanager
def progress(title: str, total: int, estimates: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each item ends. A terminal gets a bar, and a log about twenty lines.

    With `estimates`, both show the time left, at the mean pace so far.
    """
    console = Console(stderr=True)
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    latest = TextColumn("{task.description}", markup=False)
    with Progress(*columns, latest, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(text: str) -> None:
            done = int(bar.tasks[0].completed) + 1
            if estimates and done < total:
                text = f"{timedelta(seconds=round((bar.tasks[0].elapsed or 0) * (total / done - 1)))} left; {text}"
            bar.update(task, advance=1, description=text)
            if text and not console.is_terminal and (done == total or done % (1 + total // 20) == 0):
                note(f"{title} {done}/{total}: {text}")

        yield advance
