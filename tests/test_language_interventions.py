"""Language models under sites, hooks and interventions, against hooks on the plain network."""

import json

import pytest
import torch
from conftest import save_language_model

from mechicl import probes
from mechicl.errors import UserError
from mechicl.hooks import ablate, hooked, intervene, parse_sites, record
from mechicl.language import LanguageModel, Question, Script, WordList, answer
from mechicl.seeding import Stream

TOKENS = torch.randint(1, 400, (3, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model(tiny_language_model):
    return LanguageModel(tiny_language_model)


@pytest.fixture
def plain(tiny_language_model):
    """The same network, which TransformerLens has never touched."""
    return LanguageModel(tiny_language_model).network


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "bloom"])
def test_sites_add_up_to_the_stream_and_logits_have_gradients(tmp_path, family):
    model = LanguageModel(save_language_model(tmp_path, family))
    expected = model.network(TOKENS).logits
    assert [len(model.sites(part)) for part in ("head", "attn", "mlp", "resid")] == [8, 2, 2, 2]
    hooks = [site.hook for site in parse_sites(model, "L0.resid L1.attn L1.mlp L1.resid L1H3")]
    logits, cache = record(model, TOKENS, hooks, at=[2, -1])
    before, attention, mlp, after, heads = (cache[hook] for hook in hooks)
    torch.testing.assert_close(logits, expected[:, [2, -1]], atol=1e-4, rtol=0)
    torch.testing.assert_close(before + attention + mlp, after, atol=1e-4, rtol=0)
    assert heads.shape == (3, 9, 4, 8)
    nudge = torch.zeros(32, requires_grad=True)
    with hooked(model, {hooks[0]: lambda stream: stream + nudge}):
        assert torch.autograd.grad(model.logits(TOKENS)[:, 5].sum(), nudge)[0].any()


def test_a_zeroed_head_is_its_zeroed_weights_and_the_original_is_untouched(model, plain):
    without, intact = ablate(model, "L1H2", "zero"), plain(TOKENS).logits[:, -1]
    plain.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    torch.testing.assert_close(without.logits(TOKENS), plain(TOKENS).logits[:, -1])
    torch.testing.assert_close(model.logits(TOKENS), intact)
    assert without.name == f"{model.name} without L1H2 (zero)"
    twice = intervene(without, "L1H2", add=1.0)
    for each, value in ((without, 0), (twice, 1)):
        heads = record(each, TOKENS, ["blocks.1.attn.hook_z"])[1]["blocks.1.attn.hook_z"]
        assert (heads[:, :, 2] == value).all()


def test_a_mean_is_over_the_later_tokens_of_other_prompts(model, plain):
    seen, hook = [], "blocks.0.hook_mlp_out"
    plain.model.layers[0].mlp.register_forward_hook(lambda _, __, out: seen.append(out))
    for batch in WordList(model, "antonyms").prompts(16, stream=Stream.REFERENCE):
        plain(batch.clean)
    later = torch.cat([each[:, 1:].flatten(0, 1) for each in seen])
    means = record(ablate(model, "L0.mlp", task="antonyms"), TOKENS, [hook])[1][hook]
    torch.testing.assert_close(means[:, 1:], later.mean(0).expand(3, 8, -1))
    torch.testing.assert_close(means[0, 0], seen[0][0, 0])
    donors = record(ablate(model, "L0.mlp", "resample", task="antonyms"), TOKENS, [hook])[1][hook]
    assert ((donors[:, 1:, None] - later).abs().amax(-1).amin(-1) < 1e-4).all()


@pytest.mark.parametrize("tokens", ["all", -1, [2, -2]])
def test_positions_count_in_each_questions_own_prompt(model, plain, tokens):
    vector, text = torch.linspace(-3, 3, 32), TOKENS[0].tolist()
    questions = [Question(5, [7, 8, 9]), Question(9, [11, 12])]
    steered = intervene(model, "L0.resid", add=vector, tokens=tokens)
    found = answer(steered, [Script(text, questions)])[0]
    for (prefix, asked), result in zip(questions, found, strict=True):
        added = torch.zeros(prefix + len(asked), 32)
        rows = {"all": slice(None), "-1": prefix - 1, "[2, -2]": [2, prefix - 2]}[str(tokens)]
        added[rows] = vector
        with plain.model.layers[0].register_forward_hook(lambda _, __, out, a=added: out + a):
            logits = plain(torch.tensor([text[:prefix] + asked])).logits[0, prefix - 1 : -1]
        expected = logits.detach().log_softmax(-1)[range(len(asked)), asked].sum()
        assert result.log_probability == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("L2H0", {}, "They run from L0H0 to L1H3"),
        ("L0H0", {"tokens": "x"}, "no x and y tokens"),
        ("blocks.0.hook_resid_mid", {}, "only the MLP"),
        ("blocks.0.attn.hook_pattern", {}, "no mean or donor"),
        ("blocks.0.attn.hook_rot_q", {"mode": "zero", "tokens": -1}, "is no site"),
    ],
)
def test_what_cannot_be_edited_is_refused(model, site, options, message):
    with pytest.raises(UserError, match=message):
        ablate(model, site, **options)


@pytest.mark.parametrize("corruption", ["labels", "query"])
def test_corrupted_prompts_align_and_differ_only_where_they_should(model, corruption):
    words, decode = WordList(model, "antonyms"), model.tokenizer.decode
    truth, rows = dict(words.pairs), []
    for batch in words.prompts(20, examples=4, corruption=corruption):
        rows += batch.rows.tolist()
        colons = [each == model.encode(":")[0] for each in (batch.clean, batch.corrupted)]
        assert torch.equal(*colons)
        for _, *texts, right, other in zip(*batch, strict=True):
            clean, corrupted = (
                [pair[3:].split("\nA:") for pair in decode(text[1:]).split("\n\n")]
                for text in texts
            )
            assert len({query for query, _ in clean}) == 5
            assert all(label == f" {truth[query]}" for query, label in clean[:-1])
            for pairs, token in ((clean, right), (corrupted, other)):
                assert f" {truth[pairs[-1][0]]}".startswith(decode(token))
            changed = [one != two for one, two in zip(clean, corrupted, strict=True)]
            assert changed == [corruption == "labels"] * 4 + [corruption == "query"]
    assert sorted(rows) == list(range(20))


def test_fewer_examples_ask_the_same_queries(model):
    def answers(examples):
        batches = WordList(model, "antonyms").prompts(12, examples=examples)
        return {int(r): int(a) for b in batches for r, a in zip(b.rows, b.answer, strict=True)}

    assert answers(0) == answers(5)
    with pytest.raises(UserError, match="too few for 500 examples"):
        answers(500)


def test_reports_and_head_ablation_score_the_answers_first_token(cli, model, plain, tmp_path):
    def error(examples):
        batches = WordList(model, "antonyms").prompts(4, examples=examples)
        logits = [(plain(batch.clean).logits[:, -1].detach(), batch.answer) for batch in batches]
        losses = [torch.nn.functional.cross_entropy(*pair, reduction="sum") for pair in logits]
        return float(sum(losses)) / 4

    expected = {"intact": error(3), "zero_error": error(0)}
    plain.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    expected = pytest.approx(expected | {"error": error(3)}, abs=1e-4)
    options = {"words": "antonyms", "examples": 3, "prompts": 4}
    heads = probes.head_ablation(model, mode="zero", **options).set_index(["layer", "head"])
    assert heads.loc[(1, 2), ["intact", "zero_error", "error"]].to_dict() == expected
    keys = [f"--set={key}={value}" for key, value in (options | {"replacements": "zero"}).items()]
    rows = json.loads(cli("ablate", model.name, *keys, "--json", "--out=page.html"))
    row = next(row for row in rows if row["site"] == "L1H2")
    assert {key: row[key] for key in ("intact", "zero_error", "error")} == expected
    assert {row["group"] for row in rows} == {"whole", "layer", "head", "induction"}
    assert "for the model without examples" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hf:any", "lines"], "share no test"),
        (["hf:any", "--suite=sorted"], "is ablated on word lists"),
        (["lines", "--set=words=antonyms"], "are for language models"),
    ],
)
def test_a_plan_must_suit_its_models(cli, arguments, message):
    assert message in cli("ablate", *arguments, status=2)
