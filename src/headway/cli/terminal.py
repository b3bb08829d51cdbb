"""Plain text for a terminal. Importing a library for it would double the time of a quick command."""

from collections.abc import Container, Sequence


def table(rows: Sequence[Sequence[str]], right: Container[int] = (), gap: int = 2) -> list[str]:
    """The lines of a table whose columns are aligned to the left, but for those in `right`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def aligned(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    return [(" " * gap).join(aligned(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey, as text from a file may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
