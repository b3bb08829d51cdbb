"""From rows to conversations and documents."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from headway.config.reading import ReadingSettings
from headway.data.conversation import BadRow, Conversation, Document, Message, Pair, Role
from headway.data.reading import preferences
from headway.data.reading.columns import Column
from headway.data.reading.formats import read_rows
from headway.data.reading.grouping import group_rows
from headway.data.reading.messages import MessageReader, holds_messages
from headway.data.reading.parsing import MAX_CHARACTERS, TOO_LONG, unpack
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.data.reading.shapes import NAMES, PREFERENCES, Shapes
from headway.data.reading.tools import read_tools
from headway.data.reading.turns import tidy_turns
from headway.data.reading.values import as_text, is_empty, kind_of, plain_name, quote
from headway.errors import InputError

READER_VERSION = 1
"""Raised whenever the same file and settings may read differently, so that cached tokens are built again."""

BY_COLUMN = 'the table is stored by column. Write it by row, as to_json(orient="records", lines=True) does.'
NO_PAIRS = (
    'train.objective = "dpo" needs rows with "chosen" and "rejected", and this is plain text. Unset it.'
)
# The parts that belong to a whole conversation, and to none of its turns.
SHARED = ("system", "tools")
EXTRAS = ("reasoning", *SHARED)
TRANSCRIPTS = "Pairs whose Human: and Assistant: transcripts were read as conversations"
Examples = Iterator[tuple[Place, Conversation | Document | Pair | BadRow]]


def read_piece(piece: Piece, settings: ReadingSettings, notes: Counter[str]) -> Examples:
    """Streams the examples, and adds to `notes` what the user should be told, each with its count.

    A row that cannot be used is given as a `BadRow`; a file that cannot be raises `InputError`.
    """
    builder = _Builder(settings, notes)
    rows = read_rows(piece, settings, notes)
    found = False
    for example in builder.grouped(rows) if settings.columns.conversation else builder.each(rows):
        found = True
        yield example
    if not found and piece.stop is None:
        raise InputError(f"{piece.file.name} has no rows with data. Check the step that wrote it.")


class _Builder:
    def __init__(self, settings: ReadingSettings, notes: Counter[str]) -> None:
        self.settings, self.notes = settings, notes
        self.shapes = Shapes(settings.columns, settings.pairs)
        self.messages = MessageReader(settings, notes)

    def each(self, rows: FileRows) -> Examples:
        for place, row in rows:
            if isinstance(row, Document) and self.settings.pairs:
                raise InputError(f"{place}: {NO_PAIRS}")
            try:
                example = row if isinstance(row, (BadRow, Document)) else self._example(row)
            except BadRow as fault:
                example = BadRow(BY_COLUMN) if _is_by_column(row) else fault
            if example is not None:
                yield place, example

    def grouped(self, rows: FileRows) -> Examples:
        """For a table with one message a row."""
        mapped = self.shapes.mapped
        for group in group_rows(rows, self.settings.columns, self.notes):
            first = group[0][1]
            shared = {
                part: Column((key,)) for part in SHARED for key in first if plain_name(key) in NAMES[part]
            }
            shared |= {part: mapped[part] for part in SHARED if part in mapped}
            outer = [
                *shared.values(),
                *(mapped[part] for part in ("conversation", "order") if part in mapped),
            ]
            hidden = set().union(*(column.names for column in outer))
            messages: list[Message] = []
            try:
                for place, row in group:  # noqa: B007 (a fault is reported at its own row)
                    own = {key: value for key, value in row.items() if plain_name(key) not in hidden}
                    messages += self.messages.read(own)
                place = group[0][0]
                conversation = self._conversation(messages, _opening(group, shared), shared, self.notes)
            except BadRow as fault:
                yield place, fault
                continue
            self.notes[f"Conversations grouped by {mapped['conversation'].label}"] += 1
            yield place, conversation

    def _example(self, row: Any) -> Conversation | Document | Pair | None:
        if isinstance(row, list) and holds_messages(row):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise BadRow(f'the row is {kind_of(row)}. Write an object, such as {{"text": "..."}}.')
        shape = self.shapes.of(row)
        parts = shape.parts
        example: Conversation | Document | Pair
        if "chosen" in parts:
            example = self._pair(row, parts)
        elif "text" in parts:
            if is_empty(text := parts["text"].value(row, self.notes)):
                self.notes["Rows with no text passed over"] += 1
                return None
            example = Document(as_text(text, parts["text"].label))
            _check_length(len(example.text))
        else:
            turns = self._turns(row, parts)
            if (reply := shape.spare_reply) and turns[-1].role != "assistant":
                raise BadRow(
                    f"{parts['messages'].label} ends with no reply, and {quote(reply)} may be it. To train on "
                    f"that, use --set data.columns.completion={reply}; to leave it out, data.columns.messages."
                )
            example = self._conversation(turns, row, parts, self.notes)
        for note in shape.notes:
            self.notes[note] += 1
        return example

    def _pair(self, row: dict[str, Any], parts: dict[str, Column]) -> Pair:
        sides = [self._side(row, parts[part], "assistant") for part in PREFERENCES]
        are_replies = all(len(side) == 1 for side in sides)
        prompt: list[Message] = []
        if column := parts.get("prompt"):
            if are_replies and "messages" in parts:
                raise BadRow(
                    f"both {column.label} and {parts['messages'].label} could be the prompt. "
                    "Choose with data.columns.prompt or data.columns.messages."
                )
            if are_replies or not is_empty(column.value(row, Counter())):
                prompt = self._side(row, column, "user")
        elif column := parts.get("messages"):
            prompt = self.messages.read_list(column.value(row, self.notes), column.label)

        # A transcript is a prompt only where it ends with the cue for a reply.
        asked = preferences.read_transcript(prompt[0].content) if len(prompt) == 1 else None
        dialogues = [preferences.read_transcript(side[0].content) or [] for side in sides if are_replies]
        if asked and not asked[-1].content:
            prompt = asked
            sides = [[replace(side[0], content=side[0].content.strip()), *side[1:]] for side in sides]
            self.notes[TRANSCRIPTS] += 1
        elif are_replies and not prompt and all(dialogues):
            if not all(turns[-1].content for turns in dialogues):
                raise BadRow("a transcript's last turn is empty. Fill it in, or remove the row.")
            sides = dialogues
            self.notes[TRANSCRIPTS] += 1
        elif not prompt and not any(holds_messages(parts[it].value(row, Counter())) for it in PREFERENCES):
            if unused := [parts[part].label for part in SHARED if part in parts]:
                raise BadRow(f"{unused[0]} needs a conversation. {preferences.NAME_THE_PROMPT}")
            _check_length(max(len(side[0].content) for side in sides))
            pair = preferences.pair_of_texts(sides[0][0].content, sides[1][0].content)
            self.notes["Pairs of plain texts, which get no chat template"] += 1
            return pair
        history = self._history(row, parts["history"]) if "history" in parts else []
        chosen, rejected = (history + side for side in preferences.after_prompt(prompt, sides))
        # What is changed in the prompt is counted once.
        return preferences.pair_of_conversations(
            self._conversation(chosen, row, parts, self.notes),
            self._conversation(rejected, row, parts, Counter()),
        )

    def _turns(self, row: dict[str, Any], parts: dict[str, Column]) -> list[Message]:
        prompt: list[Message] = []
        if column := parts.get("messages"):
            prompt = self.messages.read_list(column.value(row, self.notes), column.label)
        elif column := parts.get("prompt"):
            prompt = self._side(row, column, "user")
        if "completion" not in parts:
            return prompt
        reply = self._side(row, parts["completion"], "assistant")
        if prompt and len(reply) > 1:
            prompt, reply = _without_repeat(prompt, reply, parts["completion"].label)
        if not prompt and len(reply) == 1:
            raise BadRow("no column is known to be the prompt. Name it with data.columns.prompt.")
        prompt = [replace(turn, trained=False) if turn.role == "assistant" else turn for turn in prompt]
        history = self._history(row, parts["history"]) if "history" in parts else []
        return history + prompt + reply

    def _side(self, row: dict[str, Any], column: Column, role: Role) -> list[Message]:
        value = column.value(row, self.notes)
        if isinstance(value, str) and value[:1].isalnum():
            return [Message(role, value)]  # Plain text, as nearly always.
        if not column.literals and holds_messages(value):
            return self.messages.read_list(value, column.label)
        if is_empty(value):
            raise BadRow(f"{column.label} is empty. Fill it in, or remove the row.")
        return [Message(role, self.messages.cell_text(value, column.label))]

    def _history(self, row: dict[str, Any], column: Column) -> list[Message]:
        """Alpaca's earlier turns, as pairs of a prompt and a reply."""
        turns = unpack(column.value(row, self.notes), column.label)
        if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
            if any(is_empty(reply) for _, reply in turns):
                raise BadRow(f"a reply in {column.label} is empty. Fill it in, or remove its pair.")
            roles: tuple[Role, Role] = ("user", "assistant")
            sides = (side for pair in turns for side in zip(roles, pair, strict=True))
            return [Message(role, as_text(text, column.label)) for role, text in sides]
        return self.messages.read_list(turns, column.label)

    def _conversation(
        self, turns: list[Message], row: dict[str, Any], parts: dict[str, Column], notes: Counter[str]
    ) -> Conversation:
        extras = {part: parts[part].value(row, notes) for part in EXTRAS if part in parts}
        if not is_empty(reasoning := extras.get("reasoning")):
            if turns[-1].role != "assistant" or turns[-1].reasoning:
                raise BadRow("data.columns.reasoning needs a last reply that has no reasoning of its own.")
            turns[-1] = replace(turns[-1], reasoning=as_text(reasoning, parts["reasoning"].label))
        if not is_empty(given := extras.get("system")):
            system = Message("system", self.messages.system_text(given))
            turns = turns if turns[0] == system else [system, *turns]
        _check_length(sum(len(turn.content) + len(turn.reasoning or "") for turn in turns))
        tools = read_tools(extras["tools"]) if "tools" in extras else ()
        return Conversation(tuple(tidy_turns(turns, self.settings, notes)), tools)


def _opening(group: list[tuple[Place, Any]], shared: dict[str, Column]) -> dict[str, Any]:
    """The columns that belong to a whole conversation, from whichever of its rows has them."""
    names = set().union(*(column.names for column in shared.values()))
    opening = dict(group[0][1])
    for _, row in group[1:]:
        for key in (key for key in row if plain_name(key) in names and not is_empty(row[key])):
            if not is_empty(opening.get(key)) and opening[key] != row[key]:
                raise BadRow(
                    f"{quote(key)} differs between the rows of this conversation. Give it one value."
                )
            opening[key] = row[key]
    return opening


def _without_repeat(
    prompt: list[Message], reply: list[Message], label: str
) -> tuple[list[Message], list[Message]]:
    """Preference data often has the whole conversation, the prompt included, in each reply."""
    for end in range(len(prompt), len(reply)):
        if reply[end - len(prompt) : end] == prompt and reply[0].role != "assistant":
            return reply[:end], reply[end:]
    if prompt[-1].role == "user" and reply[0].role in ("system", "user"):
        raise BadRow(
            f"{label} is a whole conversation that lacks the prompt. Name it with data.columns.messages instead."
        )
    return prompt, reply


def _is_by_column(row: Any) -> bool:
    """Whether this is a whole table, as `DataFrame.to_json` and `Dataset.to_dict` give one."""
    columns = list(row.values()) if isinstance(row, dict) else []
    if len(columns) > 1 and all(isinstance(cells, list) and len(cells) > 1 for cells in columns):
        return len(set(map(len, columns))) == 1 and isinstance(columns[0][0], str)
    return bool(columns) and all(isinstance(cells, dict) and "0" in cells for cells in columns)


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise BadRow(TOO_LONG)
