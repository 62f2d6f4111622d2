import pandas as pd
import pytest

from mechicl import UserError
from mechicl.evaluation.columns import bounds_of, main_measure


def table_of(**columns):
    return pd.DataFrame(columns, index=[0])


def test_bounds_are_found_whatever_the_order_of_the_columns():
    table = table_of(high=3.0, late=9.0, error=2.0, note=2.5, late_high=10.0, low=1.0, late_low=8.0)
    assert bounds_of(table, "error") == ("low", "high")
    assert bounds_of(table, "late") == ("late_low", "late_high")
    assert bounds_of(table, "note") is None


def test_an_ablation_bounds_its_increase_and_not_its_error():
    table = table_of(error=2.0, increase=1.0, low=0.0, high=3.0)
    assert (main_measure(table), bounds_of(table, "error")) == ("increase", None)


def test_a_users_measure_is_the_one_between_the_bounds():
    assert main_measure(table_of(size=9.0, loss=2.0, seed=2, low=1.0, high=3.0)) == "loss"
    with pytest.raises(UserError, match="loss_low"):
        main_measure(table_of(size=2.5, loss=2.0, low=1.0, high=3.0))
