"""What is refused. docs/reference.md lists the same numbers."""

MOST_COLUMNS = 100_000  # of a table
MOST_WIDTH = 2**20  # of a row of an array, and of a table's row after encoding
MOST_LINE_BYTES = 2**24
MOST_CATEGORIES = 10_000  # of one column that have an input of their own
MOST_VALUES = 100_000  # classes, or different texts in a column of categories
MOST_NAME_LETTERS = 1000  # of a class or a category
MOST_UNPACKED_BYTES = 2**40
TOO_VARIED = f"it has over {MOST_VALUES:,} different values, or one of over {MOST_NAME_LETTERS:,} letters"
