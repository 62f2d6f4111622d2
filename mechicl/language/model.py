"""A Hugging Face causal model, with TransformerLens's hook points when they are asked for."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.files import user_path
from mechicl.hardware import full_precision
from mechicl.language.loading import dtype_name, load_pretrained, not_causal

PREFIX = "hf:"


class LanguageModel:
    """`name` is a model on the Hub or a folder, with or without `hf:`. Its own code never runs."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        self.source = name.removeprefix(PREFIX)
        self.name, self.device = PREFIX + self.source, torch.device(device)
        if self.source.startswith(("/", ".", "~")) or Path(self.source).exists():
            self.source = str(user_path(self.source))
            if not Path(self.source, "config.json").is_file():
                raise UserError(f"{self.source} is not a model's folder: it has no config.json.")
        self.tokenizer, self.network = load_pretrained(self.name, self.source, self.device)
        self.config = self.network.config.get_text_config()
        start = self.tokenizer.bos_token_id
        self.start: list[int] = [] if start is None else [start]
        self._require_causal()

    @property
    def precision(self) -> str:
        """What it computes in, such as "float32"."""
        name = dtype_name(self.network.dtype)
        quantised = getattr(self.config, "quantization_config", None)
        return f"{name}, from quantised weights" if quantised else name

    @torch.no_grad()
    @full_precision()
    def _require_causal(self) -> None:
        """Tried, not assumed: transformers loads an encoder such as RoBERTa as a causal model."""
        if len(self.ordinary_tokens) > len(self.embeddings):
            raise UserError(f"{self.name} has fewer embeddings than its tokenizer has tokens.")
        opening, *endings = self.ordinary_tokens[-12:].tensor_split(3)
        texts = (torch.cat([opening, ending])[None].to(self.device) for ending in endings)
        first, second = (self.network(text, use_cache=False).logits[0].float() for text in texts)
        # Some models rule tokens out with a logit of minus infinity.
        change = (first.softmax(-1) - second.softmax(-1)).abs().sum(-1)
        self.require_finite(change, "probabilities")
        rounding = 1e-3 if self.network.dtype == torch.float32 else 0.1
        if change[: len(opening)].max() > rounding * change.max():
            raise not_causal(self.name, "its output at a token depends on later tokens")

    def require_finite(self, values: Tensor, what: str) -> None:
        """NaN has no rank, so it would pass for an answer, and be scored."""
        if values.isfinite().all():
            return
        weights = self.network.named_parameters()
        if damaged := next((name for name, each in weights if not each.isfinite().all()), None):
            cause = f"Its weight {damaged} is not finite in {self.precision}."
        elif self.network.dtype == torch.float16:
            cause = (
                "Its activations overflow in float16. Run it in float32, on more cards or with "
                "--device cpu."
            )
        else:
            cause = f"Its activations overflow in {self.precision}, or a hook has spoilt them."
        raise UserError(f"{self.name} gives {what} that are not finite. {cause}")

    def encode(self, text: str, after: str = "") -> list[int]:
        """The tokens of `text` where it follows `after`. Tokenizers treat a text's start apart."""

        def tokens(of: str) -> list[int]:
            return self.tokenizer.encode(
                of, add_special_tokens=False, split_special_tokens=True, verbose=False
            )

        head, whole = tokens(after), tokens(after + text)
        return whole[len(head) :] if whole[: len(head)] == head else tokens(text)

    def require_room(self, length: int) -> None:
        window = getattr(self.config, "max_position_embeddings", None)
        if window and length > window:
            raise UserError(
                f"A prompt has {length:,} tokens, and {self.name} takes at most {window:,}. "
                "Use fewer examples or a shorter text."
            )

    @cached_property
    def ordinary_tokens(self) -> Int[Tensor, " token"]:
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        return torch.tensor([i for i in range(len(self.tokenizer)) if i not in special])

    @property
    def embeddings(self) -> Float[Tensor, "token d_model"]:
        return self.network.get_input_embeddings().weight.detach()

    @cached_property
    def bridge(self) -> Any:
        """TransformerLens's view of the same network."""
        from transformer_lens.model_bridge import TransformerBridge

        is_spread = hasattr(self.network, "hf_device_map")
        try:
            return TransformerBridge.boot_transformers(
                self.source,
                hf_model=self.network,
                tokenizer=self.tokenizer,
                device=None if is_spread else self.device,
                dtype=self.network.dtype,
            )
        except (ValueError, AttributeError, NotImplementedError) as error:
            reason = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise NotApplicable(f"TransformerLens cannot hook {self.name}: {reason}") from None

    @cached_property
    def cfg(self) -> Any:
        """Its layers and heads. Whatever counts those needs attention in every layer."""
        self.require_hooks("attn.hook_pattern", "attention heads")
        return self.bridge.cfg

    @torch.no_grad()
    def require_hooks(self, point: str, parts: str) -> None:
        """Refuse unless this hook point runs in every layer. Some exist and are never called."""
        layers = range(self.bridge.cfg.n_layers)
        names, called = {f"blocks.{layer}.{point}" for layer in layers}, set()
        with ExitStack() as stack:
            for name in names & self.hook_dict.keys():
                stack.enter_context(
                    self.hook_dict[name].register_forward_hook(lambda *_, n=name: called.add(n))
                )
            self(self.ordinary_tokens[None, -4:])
        if absent := names - called:
            raise NotApplicable(
                f"This needs {parts} in every layer, and TransformerLens finds none in "
                f"{len(absent)} of the {len(layers)} layers of {self.name}."
            )

    @cached_property
    def hook_dict(self) -> dict[str, Any]:
        return self.bridge.hook_dict

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> None:
        """A pass for hooks to watch. No logits are computed."""
        self.require_room(tokens.shape[1])
        output = self.network.base_model(input_ids=tokens.to(self.device), use_cache=False)
        self.require_finite(output[0], "activations")
