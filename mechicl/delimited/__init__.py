"""CSV and its relatives, as people and spreadsheets save them."""

from mechicl.delimited.numbers import read_numbers
from mechicl.delimited.sheet import Sheet, folded, parse_sheet
