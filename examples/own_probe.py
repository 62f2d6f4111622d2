"""A probe of your own is a function from a model to a table.

mechicl probe stream-size retrieval --plugin examples/own_probe.py --snapshots --out size.html
"""

import pandas as pd

from mechicl import probes


@probes.register
def stream_size(model, task, prompts=64, seed=0):  # `task` is the model's own, or a shift of it
    """The length of the residual stream at the last query, after each block."""
    drawn = task.prompts(prompts, seed)
    _, cache = model.run_with_cache(model.to_tokens(drawn.xs, drawn.ys))
    rows = []
    for site in model.sites("resid"):
        last = cache[site.hook][:, model.layout.queries][:, -1]
        rows.append({"layer": site.layer, "size": last.norm(dim=-1).mean().item()})
    return pd.DataFrame(rows)
