# %% [markdown]
# # A tour of mechicl
# Open this file as a notebook (VS Code, or Jupyter with Jupytext), or run it as a script.

# %%
import mechicl
from mechicl import probes
from mechicl.report import curves

model = mechicl.load("retrieval")
prompts = model.task.prompts(1)

# %% Attention in the last layer
mechicl.show_attention(model, prompts.xs, prompts.ys, layer=1)

# %% Which heads are induction heads, and which heads feed them?
found = probes.induction_heads(model)
print(found)

# %% An ablated model is a predictor like any other
sites = [f"L{row.layer}H{row.head}" for row in found.itertuples()]
errors = mechicl.evaluate([model, probes.ablate(model, sites)], "in-distribution")
curves(errors, "k", "error", by="predictor")[0]

# %% When did the head form?
probes.probe("prefix-matching", model, snapshots=True)

# %% TransformerLens's own tools work too
output, cache = model.run_with_cache(model.to_tokens(prompts.xs, prompts.ys))
print(cache.decompose_resid().shape)
