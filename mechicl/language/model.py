"""A Hugging Face causal model, with TransformerLens's hook points when they are asked for."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError
from torch import Tensor

from mechicl.errors import UserError
from mechicl.files import user_path

PREFIX = "hf:"


class LanguageModel:
    """`name` is a model on the Hub or a folder, with or without `hf:`. Its own code never runs."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.source = name.removeprefix(PREFIX)
        self.name, self.device = PREFIX + self.source, torch.device(device)
        if self.source.startswith(("/", ".", "~")) or Path(self.source).exists():
            self.source = str(user_path(self.source))
            if not Path(self.source, "config.json").is_file():
                raise UserError(f"{self.source} is not a model's folder: it has no config.json.")
        # On a GPU the stored precision is kept, since an 8B model may not fit in float32.
        dtype = "auto" if self.device.type == "cuda" else torch.float32
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                self.source, trust_remote_code=False
            )
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.source,
                trust_remote_code=False,
                dtype=dtype,
                attn_implementation="eager",
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"{self.name} cannot be loaded. {_advice(error, self.source)}"
            ) from None
        self.network, report = loaded
        # transformers would leave them random.
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}.")
        self.network.to(self.device).eval()
        self.config = self.network.config.get_text_config()
        start = self.tokenizer.bos_token_id
        self.start: list[int] = [] if start is None else [start]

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

        try:
            return TransformerBridge.boot_transformers(
                self.source,
                hf_model=self.network,
                tokenizer=self.tokenizer,
                device=self.device,
                dtype=self.network.dtype,
            )
        except ValueError as error:
            raise UserError(f"TransformerLens cannot hook {self.name}: {error}") from None

    @property
    def cfg(self) -> Any:
        return self.bridge.cfg

    @cached_property
    def hook_dict(self) -> dict[str, Any]:
        return self.bridge.hook_dict

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> None:
        """A pass for hooks to watch. No logits are computed."""
        self.require_room(tokens.shape[1])
        self.network.base_model(input_ids=tokens.to(self.device), use_cache=False)


def _advice(error: Exception, source: str) -> str:
    reason = str(error).strip().partition("\n")[0]
    if "trust_remote_code" in str(error):
        return "It needs its own code to run, and mechicl never runs a model's code."
    if Path(source).exists():
        return f"Its folder is incomplete or damaged: {reason}"
    if "gated" in str(error):
        return "It is gated: accept its licence on huggingface.co, then run `hf auth login`."
    return (
        "Check the name and the network. A private or gated model needs `hf auth login`. Offline, "
        f"download the model elsewhere and pass its folder as hf:FOLDER. The cause: {reason}"
    )
