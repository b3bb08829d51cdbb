"""The code blocks of README.md and docs/, and the commands in the shell's."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from string import Template

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
ASSIGNMENT = re.compile(r"(\w+)=(.*)")


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str]
    """Those that were exported before it, or stand in front of it."""

    def __str__(self):
        return " ".join(self.words)


def blocks(page, language=None):
    """Each one's language and text. With a language, the texts in that one."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.S | re.M)
    return [
        textwrap.dedent(text) if language else (kind, text)
        for kind, text in found
        if language in (None, kind)
    ]


def commands(page):
    """As a shell would see them that is given the whole page, with `.` as its working directory."""
    known, exported = {"PWD": ".", "SLURM_ARRAY_TASK_ID": "0"}, {}
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for words in _split(Template(line).safe_substitute(known)):
            is_export, own = words[0] == "export", {}
            words = words[is_export:]
            while words and (assignment := ASSIGNMENT.fullmatch(words[0])):
                own[assignment[1]], words = assignment[2], words[1:]
            if words:
                yield Command(words, exported | own)
            else:
                known |= own
                exported |= own if is_export else {}


def _split(line):
    parts = [[]]
    for word in shlex.split(line, comments=True):
        if word in ("&&", "||", "|", ";", "&"):
            parts.append([])
        else:
            parts[-1].append(word)
    return filter(None, parts)
