"""The text that train_head.py trains on: a model's own replies to prompts, written in large batches."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

# Replies are drawn from this many of the likeliest tokens.
TOP_K = 20


@dataclass
class Texts:
    """Prompts with their replies. Both tensors are [texts, positions]."""

    tokens: torch.Tensor
    is_reply: torch.Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> "Texts":
        return Texts(self.tokens[rows], self.is_reply[rows])

    @staticmethod
    def join(parts: list["Texts"]) -> "Texts":
        return Texts(torch.cat([part.tokens for part in parts]), torch.cat([part.is_reply for part in parts]))


def attend(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    _mask: None,
    scaling: float,
    kv_cache: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for rows that are all at one position, and so need no mask.

    `kv_cache` is [layers, 2, rows, KV heads, positions up to the newest, head_dim]. transformers' own would be copied
    in every step.
    """
    new = q.shape[2]
    if kv_cache is not None:
        keys, values = kv_cache[module.layer_idx]
        keys[:, :, -new:], values[:, :, -new:] = k, v
        k, v = keys, values
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=new > 1, scale=scaling, enable_gqa=True)
    return mixed.transpose(1, 2).contiguous(), None


class Target:
    """A model whose layers all have full attention."""

    def __init__(self, name: str, device: torch.device) -> None:
        AttentionInterface.register("unmasked", attend)
        # cuDNN would build a kernel for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="unmasked")
        self.model.to(device).eval().requires_grad_(False)
        self.config = self.model.config
        kinds = set(getattr(self.config, "layer_types", None) or []) - {"full_attention"}
        if kinds:
            raise SystemExit(f"{name} has layers of {', '.join(kinds)}, but only full attention is supported")

    def cache_shape(self, rows: int, length: int) -> torch.Size:
        config = self.config
        head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        return torch.Size([config.num_hidden_layers, 2, rows, config.num_key_value_heads, length, head_dim])

    def encode(self, prompts: list[str], length: int) -> torch.Tensor:
        """Each prompt as a chat, with -1 after its end."""
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        return torch.tensor([(row + [-1] * length)[:length] for row in rows], device=self.device)

    @torch.no_grad()
    def reply(self, prompts: list[str], temperatures: torch.Tensor, length: int, deadline: float) -> Texts:
        """All rows advance together: one takes its prompt's next token while it has one, and draws the rest."""
        tokens = self.encode(prompts, length)
        is_reply = tokens < 0
        cache = torch.empty(self.cache_shape(len(prompts), length), dtype=torch.bfloat16, device=self.device)
        positions = torch.arange(length, device=self.device)[None]
        start, end = 0, int((~is_reply).sum(1).min())
        while end < length and time.monotonic() < deadline:
            inputs = {"position_ids": positions[:, start:end], "kv_cache": cache[..., :end, :]}
            logits = self.model(tokens[:, start:end], use_cache=False, logits_to_keep=1, **inputs).logits[:, 0]
            best, ids = logits.topk(TOP_K)
            noise = -torch.empty_like(best, dtype=torch.float32).exponential_().clamp(min=1e-10).log()
            drawn = ids.gather(1, (best + temperatures[:, None] * noise).argmax(1, keepdim=True))[:, 0]
            tokens[:, end] = torch.where(is_reply[:, end], drawn, tokens[:, end])
            start, end = end, end + 1
        is_end = is_reply & (tokens == self.tokenizer.eos_token_id)
        is_reply &= (is_end.cumsum(1) - is_end.long() == 0) & (positions < end)
        return Texts(tokens.clamp(min=0), is_reply)

    @torch.no_grad()
    def states(self, texts: Texts) -> tuple[torch.Tensor, torch.Tensor]:
        """The three streams that EAGLE-3 reads, end to end, and what the output head reads."""
        streams = self.model.base_model(texts.tokens, use_cache=False, output_hidden_states=True).hidden_states
        depth = self.config.num_hidden_layers
        return torch.cat([streams[layer] for layer in (2, depth // 2, depth - 3)], -1), streams[-1]
