"""A user's names as identifiers that mean nothing yet in the generated C++, CUDA and Python."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Iterable

from anyascii import anyascii

from handgrad.model.primitives import PRIMITIVES

_CPP = """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast
enum explicit export extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr
operator or_eq private protected public register reinterpret_cast requires short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true typedef typeid typename typeof union unsigned using
virtual void volatile wchar_t xor xor_eq errno linux math_errhandling stderr stdin stdout unix"""
_GENERATED = """at backward block first_row forward gather gradients inputs keys load loss loss_value parameters repeat
row_floats rows rowwise scatter scope shared_floats sizes splat stack std step store team threads x y roll_columns
shift_rows"""
_EXPORTED = """check compare cpu data descend download draw_batch epochs fan_ins fill half_of help i inverse_sqrt
is_checking j launch len loop_kernel lr math model norm np on_cpu options p range saved self sgemm start tensor_gemm
times to_half torch torch_roll train uniform update upload"""
_WORDS = f"{_CPP} {_GENERATED} {_EXPORTED}".split()
RESERVED = frozenset({*keyword.kwlist, *_WORDS, *PRIMITIVES}) - {"shift", "row", "slice"}
_GREEK = re.compile(r"GREEK \w+ LETTER (\w+)")


def identifier(name: str) -> str:
    """Returns the name in lower case, since macros are in upper case. A Greek letter is spelt out."""
    spelt = (found[1] if (found := _GREEK.fullmatch(unicodedata.name(c, ""))) else c for c in name)
    word = "_".join(re.findall(r"[a-z0-9]+", anyascii("".join(spelt)).lower()))[:40].rstrip("_")
    word = word if word[:1].isalpha() else f"v{word}"
    return f"{word}_1" if word in RESERVED or re.fullmatch("(key|mask)[0-9]+", word) else word


def take_name(wish: str, taken: set[str]) -> str:
    """Returns the first of wish, wish_2, … that is free, which then joins `taken`."""
    choices = itertools.chain([wish], (f"{wish}_{k}" for k in itertools.count(2)))
    name = next(name for name in choices if name not in taken)
    taken.add(name)
    return name


def parameter_identifiers(names: Iterable[str], others: Iterable[str] = ()) -> dict[str, str]:
    """Returns identifiers that all differ, also from those of the gradients, which have a `d` in front."""
    taken, found = {*RESERVED, *others}, {}
    for index, name in enumerate(names):
        word = identifier(name)
        while {word, f"d{word}"} & taken:
            word += f"_{index}"
        found[name] = word
        taken |= {word, f"d{word}"}
    return found
