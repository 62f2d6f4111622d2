"""CSV and its relatives, as people and spreadsheets save them."""

from mechicl.delimited.sheet import Sheet, parse_sheet
