"""Joins sources into one file, and leaves out the functions that nothing in it uses."""

import re

from handgrad_native.cache import SOURCES

_RULE = "// " + "-" * 117
_OURS, _SYSTEM = re.compile(r'#include "(.+)"'), re.compile(r"#include <.+>")
_CPP_COMMENTS, _PYTHON_COMMENTS = re.compile(r"//.*"), re.compile(r'#[^\n]*|""".*?"""', re.DOTALL)
_WORDS = re.compile(r"(?<!std::)(?<![.\w])\w+")
_DEFINITIONS = (
    re.compile(r"def (\w+)"),
    re.compile(r"#define (\w+)\("),
    re.compile(
        r"(?!class|struct|template <[^\n]*> (?:class|struct))(?:template <[^\n]*?>\s)?[\w:<>,*& ]+?[ *&](\w+)\("
    ),
)


def joined(sections: list[str]) -> str:
    """Each section is C++ that may include our sources. Those are put in place once, and the system's go first."""
    seen: set[str] = set()
    system: set[str] = set()

    def expanded(text: str) -> list[str]:
        before, lines, depth = [], [], 0
        for line in text.splitlines():
            depth += line.startswith("#if") - line.startswith("#endif")
            if ours := _OURS.fullmatch(line):
                if ours[1] not in seen:
                    seen.add(ours[1])
                    before += expanded((SOURCES / ours[1]).read_text(encoding="utf-8"))
            elif _SYSTEM.fullmatch(line) and depth == 0:
                system.add(line)
            elif line != "#pragma once":
                lines.append(line)
        own = "\n".join(lines).strip()
        return [*before, f"{_RULE}\n{own}" if own.startswith("//") else own]

    body = [part for section in sections for part in expanded(section) if part]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(["\n".join(sorted(system)), *body])) + "\n"


def _defined_by(code: str) -> str | None:
    """Returns the function or macro that a paragraph defines, if it defines just one."""
    found = next((match for pattern in _DEFINITIONS if (match := pattern.match(code))), None)
    is_alone = not re.search(r"[};]\n\w", code)
    return found[1] if found and is_alone and found[1] not in ("main", "__launch_bounds__", "__attribute__") else None


def without_unused(text: str, is_python: bool) -> str:
    """A paragraph starts in the first column, after a blank line. Overloads stay or go together."""
    paragraphs = []
    for paragraph in re.split(r"(?<=\n\n)(?=\S)", text):
        code = (_PYTHON_COMMENTS if is_python else _CPP_COMMENTS).sub("", paragraph).strip()
        paragraphs.append((paragraph, _defined_by(code), set(_WORDS.findall(code))))
    while True:
        used = {word for _, name, words in paragraphs for word in words if word != name}
        kept = [(paragraph, name, words) for paragraph, name, words in paragraphs if name is None or name in used]
        if len(kept) == len(paragraphs):
            return "".join(paragraph for paragraph, _, _ in kept)
        paragraphs = kept
