"""The live explorer of a language model, on a text that the user edits."""

from typing import Any

from dash import Dash, Input, Output, State, dcc, html

from mechicl.errors import UserError
from mechicl.hooks import MODES
from mechicl.language import LanguageModel
from mechicl.viewer.explorer import footer, menu, new_app
from mechicl.viewer.scenes import CAPTION
from mechicl.viewer.session import Choice
from mechicl.viewer.text_session import TextSession

EXAMPLE = "Q: France\nA: Paris\n\nQ: Japan\nA: Tokyo\n\nQ: Italy\nA:"
# A pass is slow, so the server is asked only once the typing pauses. A chosen query is a place in
# the old text, and is forgotten.
_ASK = """(text) => {
    const root = document.getElementById("heads");
    clearTimeout(root.timer);
    root.timer = setTimeout(() => {
        if (root.viewer) root.viewer.choice.query = null;
        const choice = { ...root.viewer?.choice };
        dash_clientside.set_props("request", { data: { text, choice } });
    }, 300);
}"""
_SHOW_SCENE = """(frame) => {
    const root = document.getElementById("heads");
    root.viewer ??= new HeadViewer(root, (choice) =>
        dash_clientside.set_props("request", { data: { text: root.text, choice } }));
    if (!frame?.scene) return;
    const hint = "Point at the map to read a weight.";
    if (root.text !== frame.text) root.viewer.readout.textContent = hint;
    root.text = frame.text;
    root.viewer.show(frame.scene);
}"""
# Each frame says which text it is of, and is hidden whenever the box holds another.
_SHOW_IF_CURRENT = """(text, frame) => {
    const isCurrent = frame?.text === text;
    const problem = isCurrent ? frame.problem : "";
    const isShown = isCurrent && !problem;
    return [{ visibility: isShown ? "visible" : "hidden" }, problem, isCurrent ? "" : "Reading…"];
}"""


def _table(rows: list[dict[str, str]]) -> html.Table:
    """A column for each token, so that the table stays low above the heads."""
    style = {"whiteSpace": "pre"}
    lines = [
        html.Tr([html.Th(name), *(html.Td(row[name], style=style) for row in rows)])
        for name in rows[0]
    ]
    return html.Table(html.Tbody(lines))


def _connect(app: Dash, session: TextSession) -> None:
    app.clientside_callback(_ASK, Input("text", "value"), prevent_initial_call=True)
    app.clientside_callback(_SHOW_SCENE, Input("frame", "data"))
    app.clientside_callback(
        _SHOW_IF_CURRENT,
        Output("shown", "style"),
        Output("problem", "children"),
        Output("waiting", "children"),
        Input("text", "value"),
        Input("frame", "data"),
    )

    @app.callback(
        Output("frame", "data"),
        Output("result", "children"),
        Output("next", "children"),
        Input("request", "data"),
        Input("mode", "value"),
    )
    def redraw(request: dict[str, Any], mode: Any) -> tuple[Any, ...]:
        text = request["text"]
        try:
            scene, result, rows = session.frame(text, Choice.parse(request["choice"]), mode)
        except UserError as error:
            return {"text": text, "problem": str(error)}, "", None
        return {"text": text, "problem": "", "scene": scene}, result, _table(rows)

    @app.callback(
        Output("plan", "data"),
        Input("save", "n_clicks"),
        State("request", "data"),
        State("mode", "value"),
        prevent_initial_call=True,
    )
    def save(_: int, request: dict[str, Any], mode: Any) -> Any:
        plan = session.plan(Choice.parse(request["choice"]), mode)
        return {"content": plan, "filename": "plan.toml"}


def text_explorer(model: LanguageModel, text: str = EXAMPLE, seed: int = 0) -> Dash:
    """The app for one language model. `text` is what the box holds at first."""
    session, app = TextSession(model, seed), new_app()
    style = {"height": "11rem", "width": "100%", "fontFamily": "monospace"}
    shown = [
        html.P(id="result", className="result", style={"whiteSpace": "pre-wrap"}),
        html.Div(id="next", className="scroll"),
        html.Div(id="heads"),
        html.P(f"{CAPTION} Click a row of the open head to choose the query.", className="caption"),
    ]
    controls = [
        html.Div(["Ablate with", menu("mode", MODES, "mean", "8rem")]),
        html.Button("Save these ablations as a plan", id="save"),
        html.Span(id="waiting", className="caption"),
    ]
    app.layout = html.Div(
        [
            html.H1(f"mechicl explorer: {model.name}"),
            dcc.Textarea(id="text", value=text, spellCheck=False, style=style),
            html.Div(controls, className="controls"),
            html.P(id="problem", className="problem"),
            html.Div(shown, id="shown", style={"visibility": "hidden"}),
            dcc.Store(id="request", data={"text": text, "choice": {}}),
            dcc.Store(id="frame"),
            dcc.Download(id="plan"),
            footer([model]),
        ]
    )
    _connect(app, session)
    return app
