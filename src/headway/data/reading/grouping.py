"""Tables with one message a row. The rows of a conversation need not be adjacent, so they sort on disk."""

import pickle
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from headway.config.reading import Columns
from headway.data.conversation import BadRow
from headway.data.reading.columns import Column, parse_column
from headway.data.reading.pieces import FileRows, Place
from headway.data.reading.values import as_text, kind_of, quote
from headway.errors import InputError

IN_ORDER = """
    SELECT min(rowid) OVER (PARTITION BY conversation) AS first, place, columns
    FROM rows ORDER BY first, position, rowid
"""


def group_rows(rows: FileRows, columns: Columns, notes: Counter[str]) -> Iterator[list[tuple[Place, Any]]]:
    """Each conversation's rows, with the conversations in the order in which they first appear."""
    conversation = parse_column(columns.conversation or "")
    order = parse_column(columns.order) if columns.order else None
    # With no name, SQLite keeps the database in memory while it is small, and then in a temporary file.
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute(
            "CREATE TABLE rows (conversation TEXT, position NUMERIC, place INTEGER, columns BLOB)"
        )
        for place, row in rows:
            try:
                keys = (
                    _key(row, conversation, notes),
                    _position(_key(row, order, notes), order) if order else 0,
                )
            except BadRow as fault:
                # Skipping it would leave a hole in a conversation that cannot be named.
                raise InputError(f"{place}: {fault}") from None
            database.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", (*keys, place.index, pickle.dumps(row)))
        for _, members in groupby(database.execute(IN_ORDER), key=lambda member: member[0]):
            yield [(replace(place, index=index), pickle.loads(row)) for _, index, row in members]


def _key(row: Any, column: Column, notes: Counter[str]) -> str:
    if isinstance(row, BadRow):
        raise row
    if not isinstance(row, dict):
        raise BadRow(f"data.columns.conversation needs rows with columns, and this is {kind_of(row)}.")
    return as_text(column.value(row, notes), column.label).strip() or as_text(None, column.label)


def _position(text: str, column: Column) -> str | float:
    """Other text would sort by the alphabet, which puts 1/1/2024 before 12/31/2023."""
    if re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d+)?", text):
        return text  # SQLite makes it a number, and keeps every digit of a time in nanoseconds.
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise BadRow(
            f"{column.label} is {quote(text)}, which gives no order. Use numbers or times such as "
            "2024-01-31 09:30:00, or unset data.columns.order to keep the order of the rows."
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
