import csv
import io

import pytest
import torch

from mechicl import UserError, predict_file

CLEAN = "x,y\n0.5,2\n1.5,4\n-1,-1\n10,\n"
SAVED = {
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "quoted commas": 'x,y\n"0,5",2\n"1,5",4\n-1,-1\n10\n',
    "order and case": " Y , X\n2,0.5\n4,1.5\n\N{MINUS SIGN}1,-1\n,1e1\n",
    "index": ",x,y\n0,0.5,2\n1,1.5,4\n2,-1,-1\n3,10,\n",
    "title and blanks": "My data, with x and y\n\nx,y,\n0.5,2,\n,,\n1.5,4,\n\n-1,-1,\n10,,\n\n",
}


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "données 1.csv").write_bytes(text.encode())
        return tmp_path / "données 1.csv"

    return write


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_clean_answer(cli, write, form):
    clean = cli("predict", "least-squares", write(CLEAN))
    assert float(list(csv.DictReader(io.StringIO(clean)))[-1]["prediction"]) == pytest.approx(21)
    assert cli("predict", "least-squares", write(SAVED[form])) == clean


def test_prompts_are_apart_and_queries_are_no_context(write, tiny_run):
    table = predict_file(tiny_run, write("prompt,x,y\na,1,2\nb,7,7\na,5,\na,2,3\nb,1,\na,3,\n"))
    model = tiny_run.model()

    def last(xs, ys):
        return model.predict(
            torch.tensor([xs]).float()[..., None], torch.tensor([ys]).float()[..., None]
        )[0, -1].item()

    expected = [
        last([1], [0]),
        last([7], [0]),
        last([1, 5], [2, 0]),
        last([1, 2], [2, 0]),
        last([7, 1], [7, 0]),
        last([1, 2, 3], [2, 3, 0]),
    ]
    assert table["prediction"].tolist() == pytest.approx(expected, abs=1e-5)


def test_numbered_columns_are_read_in_numeric_order(write):
    table = predict_file("nearest-neighbours", write("x2,y2,x1,y1\n1,2,3,4\n5,,6,\n"))
    assert table.iloc[1].dropna().to_dict() == {
        "x1": 6,
        "x2": 5,
        "prediction1": 4,
        "prediction2": 2,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("1,2\n3,4\n", "no header row"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n\nnan,3\n", "line 4: x 'nan' is not a finite"),
        ("x,y\n1,1e999\n", "line 2: y '1e999' is not a finite"),
        ("x,y\n,2\n", "line 2: x is empty"),
        ("x,y\n1,5,2,5\n", "line 2: 4 values under 2 columns"),
        ("x\ty\n1,234\t2\n", "line 2: '1,234' may be a decimal"),
        ("x;y\n1,5;2\n1.5;2\n", "one decimal mark"),
        ("x1,x3,y\n1,2,3\n", "no gap or repeat"),
        ("x1,x2,y\n1,2,3\n", "line 2.*dimension 1.*got 2"),
        ("prompt,x,y\na,2,3\nA,3,4\n", "line 3: is the prompt 'A' the same as 'a'"),
        ("promt,x,y\n1,2,3\n", "name it prompt"),
        ("prompt,x,y\na,2,3\n,3,4\n", "line 3: prompt is empty"),
    ],
)
def test_faults_are_named(write, tiny_run, text, message):
    with pytest.raises(UserError, match=message):
        predict_file(tiny_run, write(text))


def test_the_decimal_mark_can_be_given(write):
    assert predict_file("zero", write("x\ty\n1,234\t2\n"), ",")["x"].item() == 1.234


def test_prompt_names_do_not_become_formulas(cli, write):
    assert (
        cli("predict", "zero", write("prompt,x,y\n=1+1,-1,2\n")).splitlines()[1]
        == "'=1+1,-1.0,2.0,0.0"
    )
