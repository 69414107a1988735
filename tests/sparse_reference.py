"""Sparse attention and the built-in policies in PyTorch, from their definitions. It shares nothing with tokmill."""

import math
from dataclasses import dataclass

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

PAGE = 16

# A policy takes one KV head's queries [step, head, dim], its keys and values [page, token, dim], and which pages are
# scored at which step [step, page]. It gives the scores [step, page].


def stored(field):
    return field.bfloat16().float()


def centroid(q, k, v, scored):
    return q.mean(1) @ stored(k.mean(1)).T


def softmax_centroid(q, k, v, scored):
    logits = q @ stored(k.mean(1)).T / math.sqrt(q.shape[-1])
    return logits.masked_fill(~scored[:, None], -math.inf).softmax(-1).amax(1)


def quest(q, k, v, scored):
    q = q[:, :, None]
    return torch.maximum(q * stored(k.amax(1)), q * stored(k.amin(1))).sum(-1).amax(1)


def best_run(policy, tokens):
    """That policy's best score among a page's runs of so many tokens."""
    return lambda q, k, v, scored: torch.stack([policy(q, run, v, scored) for run in k.split(tokens, 1)]).amax(0)


def quest_masked(q, k, v, scored):
    dim = q.shape[-1]
    used = torch.arange(dim) % (dim // 2) >= dim // 8
    return quest(q[..., used], k[..., used], v, scored)


def centroid_value_norm(q, k, v, scored):
    return centroid(q, k, v, scored) * stored(v.norm(dim=-1).mean(1))


def running_average(q, k, v, scored):
    states = [torch.zeros(len(k))]
    for scores, pages in zip(centroid(q, k, v, scored), scored, strict=True):
        states.append(torch.where(pages, 0.5 * states[-1] + 0.5 * scores, states[-1]))
    return torch.stack(states[1:])


POLICIES = {
    "centroid": centroid,
    "softmax-centroid": softmax_centroid,
    "quest": quest,
    "quest-subpage": best_run(quest, 8),
    "centroid-subpage": best_run(centroid, 4),
    "quest-masked": quest_masked,
    "centroid-value-norm": centroid_value_norm,
    "running-average": running_average,
}


@dataclass(frozen=True)
class Budget:
    top_k: int
    first: int
    last: int
    ratio: float

    def select(self, scores):
        """The pages to keep, given the scores of all those before a position's own."""
        count = len(scores) + 1
        kept = min(count, max(self.top_k + self.first + self.last, math.floor(count * self.ratio)))
        ranked = sorted(range(self.first, count - self.last), key=lambda page: (scores[page], page), reverse=True)
        best = ranked[: kept - self.first - self.last]
        return sorted({*range(self.first), *best, *range(count - self.last, count)})


@dataclass
class Head:
    """One KV head's keys and values [position, dim], and its group's queries at generated positions."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @property
    def positions(self):
        return torch.arange(len(self.k) - len(self.q), len(self.k))

    def scores(self, policy):
        """For each generated position, the scores of the pages before its own. All must be past their budget."""
        k, v = (x[: len(x) // PAGE * PAGE].unflatten(0, (-1, PAGE)) for x in (self.k, self.v))
        scored = torch.arange(len(k)) < self.positions[:, None] // PAGE
        scores = POLICIES[policy](self.q, k, v, scored)
        return [row[pages].tolist() for row, pages in zip(scores, scored, strict=True)]

    def mass(self, kept):
        """For each generated position, the share of dense attention's weight in its kept pages."""
        logits = self.q @ self.k.T / math.sqrt(self.q.shape[-1])
        future = torch.arange(len(self.k)) > self.positions[:, None, None]
        weights = logits.masked_fill(future, -math.inf).softmax(-1).mean(1)
        return (weights * tokens_of(kept, len(self.k))).sum(-1).tolist()


def tokens_of(kept, length):
    """Lists of pages as a mask [step, position]."""
    mask = torch.tensor([[page in pages for page in range(length // PAGE + 1)] for pages in kept])
    return mask.repeat_interleave(PAGE, 1)[:, :length]


class Model:
    """transformers' model, whose generated positions read only the pages that they are told to."""

    def __init__(self, folder, dtype):
        AttentionInterface.register("paged_reference", attend)
        self.network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="paged_reference")

    @torch.inference_mode()
    def run(self, prompt, reply, kept):
        """The logprobs of the reply's tokens, and a Head for each (layer, KV head) in `kept`.

        `kept` gives each of those its pages at each generated position. All else is dense.
        """
        heads = {}
        inputs = torch.tensor([prompt + reply[:-1]])
        logits = self.network(inputs, use_cache=False, kept=kept, heads=heads).logits[0, len(prompt) - 1 :]
        return logits.float().log_softmax(-1)[range(len(reply)), reply].tolist(), heads


def attend(module, q, k, v, attention_mask, *, kept, heads, scaling, sliding_window=None, **_):
    length, outputs = q.shape[2], []
    for head, queries in enumerate(q.chunk(k.shape[1], 1)):
        keys, values = k[:, head, None], v[:, head, None]
        mask = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (sliding_window or length))
        if pages := kept.get((module.layer_idx, head)):
            mask[-len(pages) :] &= tokens_of(pages, length)
            generated = queries[0, :, -len(pages) :].transpose(0, 1)
            heads[module.layer_idx, head] = Head(generated.float(), keys[0, 0].float(), values[0, 0].float())
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, 1).transpose(1, 2), None
