"""A user's names as identifiers that mean nothing yet in the printed C++, CUDA and Python."""

import keyword
import re
import unicodedata
from collections.abc import Iterable

_CPP = """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast
enum explicit export extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr
operator or_eq private protected public register reinterpret_cast requires short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true typedef typeid typename typeof union unsigned using
virtual void volatile wchar_t xor xor_eq errno linux math_errhandling stderr stdin stdout unix"""
_PRINTED = """abs at backward batch block column_index column_sum dropout exact exp first_row forward functional gather
gradients if_positive inputs join keys load log loss loss_value memory negate np number p parameters matmul relu
relu_inputs repeat row_floats row_max row_sum rows rowwise saved scatter scope shared_floats sigmoid sizes splat stack
std step store tanh team torch x y backward_memory download dropout_keep forward_memory roll roll_columns shift_rows"""
_TAKEN = {*keyword.kwlist, *_CPP.split(), *_PRINTED.split()}
_GREEK = re.compile(r"GREEK \w+ LETTER (\w+)")
_CYRILLIC = str.maketrans("абвгдезиклмнопрстуфхцыэ", "abvgdeziklmnoprstufhcye", "ъь") | str.maketrans(
    {"ж": "zh", "ч": "ch", "ш": "sh", "щ": "shch", "ю": "yu", "я": "ya"}
)


def identifier(name: str) -> str:
    """In lower case, since macros are in upper. Greek and Cyrillic letters are spelt in Latin ones."""
    letters = [
        c for c in unicodedata.normalize("NFKD", name).lower().translate(_CYRILLIC) if not unicodedata.combining(c)
    ]
    spelt = (found[1] if (found := _GREEK.fullmatch(unicodedata.name(c, ""))) else c for c in letters)
    word = "_".join(re.findall(r"[a-z0-9]+", "".join(spelt).lower()))[:40].rstrip("_")
    word = word if word[:1].isalpha() else f"v{word}"
    return f"{word}_1" if word in _TAKEN else word


def parameter_identifiers(names: Iterable[str]) -> dict[str, str]:
    """No two are alike, and neither are their gradients', which have a `d` in front."""
    taken, found = set(_TAKEN), {}
    for index, name in enumerate(names):
        word = identifier(name)
        while {word, f"d{word}"} & taken:
            word += f"_{index}"
        found[name] = word
        taken |= {word, f"d{word}"}
    return found
