"""Numbers as pages and tables print them."""

import pytest

from handgrad.system.words import figure


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (7.914e-5, "0.0000791"), (0.09998, "0.100"), (9.996, "10.0"), (99.96, "100"), (12345.6, "12,346")],
)
def test_a_figure_has_three_digits_even_where_rounding_carries(value, text):
    assert figure(value) == text
