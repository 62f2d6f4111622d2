"""`mechicl predict` on files of symbols and of class labels."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from mechicl import UserError, predict_file
from mechicl.estimators import BigramPosterior
from mechicl.evaluation.prompt_rows import read_prompts
from mechicl.model import Architecture
from mechicl.table_text import to_csv, to_json
from mechicl.tasks import Markov

TWO = [[0, 2, 2, 1, 0, 2], [1, 1, 0, 2, 0, 0]]
ARRAY = np.array(TWO)
LONG = pd.DataFrame({"prompt": ["a"] * 6 + ["b"] * 6, "x": ARRAY.flatten()})
SAVED = {
    "spaces": "0 2 2 1 0 2\n1  1 0 2 0 0",
    "commas, a comment and blank lines": "# two chains\n\n0, 2, 2, 1, 0, 2\n\n1,1,0,2,0,0\n\n",
    "a spreadsheet's padding": "0;2;2;1;0;2;;\n;;;;;;;\n1;1;0;2;0;0;;\n",
    "tabs": "0\t2\t2\t1\t0\t2\n1\t1\t0\t2\t0\t0\n",
    "quoted": '"0","2","2","1","0","2"\n"1 1 0 2 0 0",,\n',
    "decimal commas": "0,0;2,0;2,0;1,0;0,0;2,0\n1,00;1,00;0,00;2,00;0,00;0,00\n",
    "run together": "022102\n110200\n",
    "savetxt": "\n".join(" ".join(f"{symbol:.18e}" for symbol in row) for row in TWO),
    "JSON": json.dumps(TWO, indent=2),
    "JSON lines": "\n".join(map(json.dumps, TWO)),
    "NumPy": str(ARRAY),
    "NumPy's repr": repr(ARRAY.astype("int8")),
    "PyTorch": str(torch.tensor(TWO)),
    "pandas": pd.DataFrame(TWO).to_csv(),
    "R": '"","V1","V2","V3","V4","V5","V6"\n"1",0,2,2,1,0,2\n"2",1,1,0,2,0,0\n',
    "numbered columns": "x1,x2,x3,x4,x5,x6\n0,2,2,1,0,2\n1,1,0,2,0,0\n",
    "a column": LONG.to_csv(),
    "a title, and prompts in turn": "My data\n"
    + LONG.iloc[np.arange(12).reshape(2, 6).T.flatten()].to_csv(index=False),
    "a cell for each": pd.DataFrame({"Tokens": TWO}).to_csv(),
    "named cells": "prompt,sequence\na,0 2 2 1 0 2\nb,110200\n",
}


def sequences_in(text, **columns):
    rows = read_prompts(text, "s.txt", Markov(), **columns)
    return [rows.xs[each].tolist() for each in rows.prompts.values()]


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "s.txt").write_text(text)
        return tmp_path / "s.txt"

    return write


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED)
def test_sequences_are_read_as_people_save_them(form):
    assert sequences_in(SAVED[form]) == TWO


@pytest.mark.parametrize(
    "text",
    ["0\n2\n1\n", "Symbol\n0\n2\n1\n", ",0\n0,0\n1,2\n2,1\n", "x,y\n0,2\n2,1\n1,\n", "0 2 1"],
)
def test_one_column_is_one_sequence(text):
    assert sequences_in(text) == [[0, 2, 1]]


def test_a_comma_is_a_decimal_mark_only_among_single_symbols():
    assert sequences_in("index;x\n0;1,0\n1;2,0\n") == [[1, 2]]
    assert sequences_in("index;x\n0;1,0\n1;2,0,1\n") == [[1, 0], [2, 0, 1]]


def test_a_column_can_be_named():
    assert sequences_in("day,Weather\n1,0\n2,2\n", x=["weather"]) == [[0, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 2\n\n1 0 3 1\n", "line 3, place 3: '3' is outside the alphabet, .* from 0 to 2"),
        ("x\n0\n-1\n", "line 3: '-1' is outside"),
        ("0,1.5,2", "line 1, place 2: '1.5' is outside"),
        ("0101017", "line 1, place 7: '7' is outside"),
        ("0\n12\n1\n", "line 2: '12' is outside"),
        ("[[0, 1],\n [2, 1, 5]]", "line 2, place 3: '5' is outside"),
        ("0 1 1e999", "place 3: '1e999' is outside"),
        ("My chains\n0 1 2\n", "line 1, place 1: 'My' .* must start with #"),
        ("0,1\n#DIV/0!,1\n", "line 2, place 1: '#DIV/0!' is outside"),
        ("0,,2\n", "line 1, place 2: a symbol is missing"),
        ("x,y\n0,1\n,2\n", "line 3: a symbol is missing"),
        ("x,y\n0,1\n2,2\n", "line 2: the label is 1, and the next symbol is 2"),
        ("0\n1\n\n2\n1\n", "line 4: does another sequence start"),
        (pd.DataFrame(np.ones((2, 12), int)).to_csv(index=False), "number the columns"),
        ("sequence,symbol\n1,0\n1,2\n", "name it prompt"),
        ("note,x\na,0\nb,1\nTotal,1\n", "line 4: .* sum up"),
        ("0 " * 5000, "5,000 symbols, and the limit is 4,096"),
        ("# nothing\n", "holds no symbols"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(UserError, match=message):
        sequences_in(text)


def test_counts_by_hand(write):
    table = predict_file("bigram:symbols=4", write("0 2 0 2 0\n1"))
    assert table["y"].tolist() == [2, 0, 2, 0, pd.NA, pd.NA]
    assert table["prediction"][4] == 2
    assert table.iloc[4, -5:].tolist() == pytest.approx([3 / 6, 1 / 6, 1 / 6, 3 / 6, 1 / 6])
    assert table["probability"][5] == pytest.approx(1 / 4)
    assert json.loads(to_json(table))[4]["y"] is None
    pd.testing.assert_frame_equal(predict_file("bigram:symbols=4", write(to_csv(table))), table)


def test_an_estimator_says_which_alphabet_it_took_from_the_file(write):
    with pytest.warns(UserWarning, match="from 0 to 2.*unigram:symbols=4"):
        table = predict_file("unigram", write("020202"))
    assert table["probability of 1"].iloc[-1] == pytest.approx(1 / 9)
    with pytest.raises(UserError, match="needs the task"):
        predict_file("bigram-posterior", write("0 1"))


@pytest.mark.parametrize(
    "predictor",
    [Architecture(layers=1, width=8).make(Markov()), BigramPosterior(task=Markov(pool=3))],
)
def test_a_file_gives_what_predict_gives(write, predictor):
    table = predict_file(predictor, write(SAVED["spaces"]))
    expected = predictor.predict(ARRAY, ARRAY).exp().flatten(0, 1)
    np.testing.assert_allclose(table.filter(like="probability of"), expected, atol=1e-6)
    assert table["prediction"].tolist() == expected.argmax(-1).tolist()


def test_class_labels(write):
    text = "x1,x2,y\n0,0,3\n5,5,1\n4,5,\n0,1,\n"
    assert predict_file("nearest-label:labels=4", write(text))["prediction"][2:].tolist() == [1, 3]
    with pytest.raises(UserError, match="line 2: the label '3' is outside the classes"):
        predict_file("nearest-label:labels=3", write(text))
