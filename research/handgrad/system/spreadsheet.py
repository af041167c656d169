"""Keeps text as text in a CSV file that a spreadsheet opens."""

import re


def as_text(text: str) -> str:
    """An apostrophe goes before what a spreadsheet would run as a formula, or turn into a date or another number."""
    numbers = re.split(r"[-./]", text) if re.fullmatch(r"[0-9]{1,4}([-./][0-9]{1,4}){1,2}", text) else []
    is_date = numbers and sum(int(number) > 31 for number in numbers) <= 1
    is_number = re.fullmatch(r"0[0-9]+|[0-9]{12,}|[0-9]+[eE][0-9]+|[0-9]+\.[0-9]+", text)
    return f"'{text}" if is_date or is_number or re.match(r"\s*[-=+@]|[\t\r]", text) else text
