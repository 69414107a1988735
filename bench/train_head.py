#!/usr/bin/env python3
"""Train a small EAGLE-3 head for a model within a time limit, and print its acceptance on held-out prompts.

The model answers the prompts itself.  The head learns the model's distributions over those replies, several drafts
deep, with its own states standing in for the model's after the first.  Needs torch and transformers.

    head_prompts.py bierce.txt /usr/lib/python3.11/*.py > prompts.jsonl
    train_head.py HuggingFaceTB/SmolLM2-135M-Instruct models/smollm2-eagle3 prompts.jsonl --seconds 150
"""

# ruff: noqa: E402
import time

# Importing takes part of the time.
STARTED = time.monotonic()

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn import functional

from head_data import Target, Texts
from make_head import eagle3_config, eagle3_shapes, vocabulary_tensors, write_head

# The shares of the time, once the model is loaded, at which writing replies ends and at which training does.
DATA_SHARE, TRAINING_SHARE = 0.33, 0.96
LEARNING_RATE, WARM_UP_STEPS = 3e-3, 20
# A draft's loss counts this much of that of the draft before it, since it matters only if that one is accepted.
DEPTH_WEIGHT = 0.8
# The model's pass costs more than the head's, so the states of this many batches are kept, and each is used twice.
KEPT_BATCHES, USES = 32, 2

# Texts, and the two results of `Target.states` for them.
Batch = tuple[Texts, torch.Tensor, torch.Tensor]


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:6.1f} s  {text}", flush=True)


class Eagle3:
    def __init__(self, target: Target, vocabulary: torch.Tensor, mlp_width: int, sample: Texts) -> None:
        self.config = eagle3_config(target.config.to_dict(), len(vocabulary)) | {"intermediate_size": mlp_width}
        self.vocabulary = vocabulary
        self.maps = vocabulary_tensors(vocabulary, target.config.vocab_size)
        self.embed = target.model.get_input_embeddings()
        self.target_rows = target.model.get_output_embeddings().weight[vocabulary]
        # The streams' channels differ in size by orders of magnitude. They are evened out, and `fc` is saved with that.
        self.tap_scale = target.states(sample)[0][:, 1:].float().square().mean((0, 1)).add(1e-6).rsqrt()
        self.weights = {}
        for name, shape in eagle3_shapes(self.config).items():
            values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * shape[1] ** -0.5 / 2
            self.weights[name] = values.to(target.device)
        rows = self.target_rows.float()
        self.weights["lm_head"] = rows - rows.mean(0)
        for values in self.weights.values():
            values.requires_grad_()

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x.bfloat16(), self.weights[name].bfloat16())

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[name], self.config["rms_norm_eps"]).bfloat16()

    def heads(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """Queries, keys or values, with a head for each of the queries'."""
        x = self.linear(x, f"midlayer.self_attn.{name}_proj").unflatten(-1, (-1, self.config["head_dim"]))
        groups = self.config["num_attention_heads"] // x.shape[2]
        return x[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3).transpose(1, 2)

    def rotate(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        width = self.config["head_dim"]
        angles = positions[:, None] * self.config["rope_theta"] ** (-torch.arange(0, width, 2, device=x.device) / width)
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def unroll(self, tokens: torch.Tensor, taps: torch.Tensor, depth: int) -> Iterator[torch.Tensor]:
        """The logits of each draft in turn, for a chain from every position. Those of draft d at i are for i + d + 2.

        A chain sees the first pass's keys up to its own position, and of each later pass only its own.
        """
        slots = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.linear(taps * self.tap_scale, "fc").float()
        keys, values, masks = [], [], []
        for draft in range(depth):
            embedding = self.norm(self.embed(tokens.roll(-1 - draft, 1)), "midlayer.input_layernorm")
            both = torch.cat([embedding, self.norm(x, "midlayer.hidden_norm")], -1)
            q = self.rotate(self.heads(both, "q"), slots + draft)
            keys.append(self.rotate(self.heads(both, "k"), slots + draft))
            values.append(self.heads(both, "v"))
            masks.append(slots == slots[:, None] if draft else slots <= slots[:, None])
            seen = torch.cat(keys, 2), torch.cat(values, 2), torch.cat(masks, 1)
            mixed = functional.scaled_dot_product_attention(q, *seen).transpose(1, 2).flatten(2)
            x = x + self.linear(mixed, "midlayer.self_attn.o_proj")
            h = self.norm(x, "midlayer.post_attention_layernorm")
            h = functional.silu(self.linear(h, "midlayer.mlp.gate_proj")) * self.linear(h, "midlayer.mlp.up_proj")
            x = x + self.linear(h, "midlayer.mlp.down_proj")
            yield self.linear(self.norm(x, "norm"), "lm_head")

    def loss(self, texts: Texts, taps: torch.Tensor, outputs: torch.Tensor, depth: int) -> torch.Tensor:
        """The cross-entropy against the model, where the reply's token is one that the head can draft."""
        wanted = functional.linear(outputs, self.target_rows).softmax(-1)
        is_scored = texts.is_reply & self.maps["t2d"][texts.tokens]
        total = torch.zeros((), device=taps.device)
        for draft, logits in enumerate(self.unroll(texts.tokens, taps, depth)):
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            errors = -(wanted.roll(-1 - draft, 1) * logprobs).sum(-1)[:, : -2 - draft]
            total = total + DEPTH_WEIGHT**draft * (errors * is_scored[:, 2 + draft :]).sum()
        return total / is_scored.sum().clamp(min=1)

    def save(self, folder: Path) -> None:
        weights = self.weights | {"fc": self.weights["fc"] * self.tap_scale}
        tensors = {f"{name}.weight": values.detach().bfloat16() for name, values in weights.items()}
        write_head(self.config, tensors | self.maps, folder)


def write_replies(target: Target, prompts: list[str], deadline: float, args: argparse.Namespace) -> tuple[Texts, Texts]:
    """The held-out texts, which are greedy, and the others, at temperatures up to 1."""
    rows = args.rows
    if target.device.type == "cuda":
        rows = min(rows, torch.cuda.mem_get_info()[0] // 2 // (2 * target.cache_shape(1, args.length).numel()))
    stream = itertools.chain(prompts[: args.held_out], itertools.cycle(prompts[args.held_out :]))
    parts: list[Texts] = []
    while time.monotonic() < deadline:
        temperatures = torch.rand(rows, device=target.device)
        temperatures[: max(args.held_out - rows * len(parts), 0)] = 0
        parts.append(target.reply(list(itertools.islice(stream, rows)), temperatures, args.length, deadline))
        say(f"{rows} replies with {int(parts[-1].is_reply.sum()):,} tokens")
    texts = Texts.join(parts)
    held_out, others = texts[: args.held_out], texts[args.held_out :]
    others = others[others.is_reply.any(1)]
    if len(others) < args.batch:
        raise SystemExit(f"there was time for only {len(others)} replies to train on; give it more --seconds")
    return held_out, others


def batches(target: Target, texts: Texts, size: int) -> Iterator[Batch]:
    """Texts with the model's states, without end."""
    while True:
        for kept in torch.randperm(len(texts), device=target.device).split(size * KEPT_BATCHES):
            computed: list[Batch] = []
            for rows in kept.split(size):
                taps, outputs = target.states(texts[rows])
                computed.append((texts[rows], taps, outputs))
                yield computed[-1]
            yield from computed * (USES - 1)


def train(head: Eagle3, data: Iterator[Batch], depth: int, deadline: float) -> None:
    inner = {name: values for name, values in head.weights.items() if values.dim() == 2 and name != "lm_head"}
    others = [values for name, values in head.weights.items() if name not in inner]
    optimizers = [
        torch.optim.Muon(list(inner.values()), LEARNING_RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0),
    ]
    start, reports = time.monotonic(), 0
    for step, (texts, taps, outputs) in enumerate(data, 1):
        progress = (time.monotonic() - start) / (deadline - start)
        if not 0 <= progress < 1:
            return
        loss = head.loss(texts, taps, outputs, depth)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.weights.values(), 1.0)
        for optimizer in optimizers:
            # It is level until half the time is gone, and then falls to nothing.
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, 1, 2 * (1 - progress))
            optimizer.step()
            optimizer.zero_grad()
        if progress * 10 >= reports:
            say(f"step {step}: loss {loss.item():.3f}")
            reports += 1


@torch.no_grad()
def acceptance(head: Eagle3, target: Target, texts: Texts, args: argparse.Namespace) -> list[tuple[int, int]]:
    """For each draft of a step, how often it was accepted and how often it was reached, in greedy decoding."""
    accepted, reached = [0] * args.depth, [0] * args.depth
    for start in range(0, len(texts), args.batch):
        part = texts[start : start + args.batch]
        chains = head.unroll(part.tokens, target.states(part)[0], args.depth)
        drafts = torch.stack([head.vocabulary[logits.argmax(-1)] for logits in chains], -1).tolist()
        for tokens, is_reply, guesses in zip(part.tokens.tolist(), part.is_reply.tolist(), drafts, strict=True):
            positions = [position for position, is_own in enumerate(is_reply) if is_own]
            newest = min(positions, default=0)
            while newest + args.depth <= max(positions, default=0):
                for draft, guess in enumerate(guesses[newest - 1]):
                    newest += 1
                    reached[draft] += 1
                    if guess != tokens[newest]:
                        break
                    accepted[draft] += 1
                else:
                    newest += 1
    return list(zip(accepted, reached, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("folder", type=Path, help="where the head goes, with held_out.jsonl")
    parser.add_argument("prompts", type=Path, nargs="+", help="files with a JSON string on each line")
    parser.add_argument("--seconds", type=float, default=150, help="for everything (%(default)s)")
    parser.add_argument("--vocabulary", type=int, default=6400, help="the tokens that it can draft (%(default)s)")
    parser.add_argument("--mlp-width", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--depth", type=int, default=3, help="the drafts in a chain (%(default)s)")
    parser.add_argument("--length", type=int, default=256, help="tokens in a prompt and its reply (%(default)s)")
    parser.add_argument("--rows", type=int, default=4096, help="replies at once, if memory allows (%(default)s)")
    parser.add_argument("--batch", type=int, default=64, help="texts in a training step (%(default)s)")
    parser.add_argument("--held-out", type=int, default=256, help="prompts to measure it on (%(default)s)")
    args = parser.parse_args()
    if args.folder.resolve() == Path(args.model).resolve():
        parser.error("the head would overwrite the model; give it a folder of its own")
    prompts = sorted({json.loads(line) for path in args.prompts for line in path.read_bytes().splitlines() if line})
    if len(prompts) <= args.held_out:
        parser.error(f"there are {len(prompts)} prompts, and {args.held_out} are to be held out; give it more")
    random.Random(0).shuffle(prompts)
    torch.manual_seed(0)
    target = Target(args.model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    say(f"loaded {args.model} and {len(prompts):,} prompts")
    loaded = time.monotonic()
    left = STARTED + args.seconds - loaded
    if left <= 0:
        raise SystemExit("loading took all the time; give it more --seconds")

    held_out, texts = write_replies(target, prompts, loaded + DATA_SHARE * left, args)
    torch.cuda.empty_cache()
    counts = texts.tokens[texts.is_reply].bincount(minlength=target.config.vocab_size)
    vocabulary = counts.topk(args.vocabulary).indices.sort().values
    covered = torch.isin(held_out.tokens[held_out.is_reply], vocabulary).float().mean()
    say(f"{int(counts.sum()):,} tokens to train on; the head can draft {covered:.1%} of the held-out ones")

    head = Eagle3(target, vocabulary, args.mlp_width, texts[: args.batch])
    train(head, batches(target, texts, args.batch), args.depth, loaded + TRAINING_SHARE * left)
    head.save(args.folder)
    (args.folder / "held_out.jsonl").write_text("".join(json.dumps(text) + "\n" for text in prompts[: args.held_out]))
    say(f"wrote {(args.folder / 'model.safetensors').stat().st_size / 1e6:.2f} MB to {args.folder}")
    found = acceptance(head, target, held_out, args)
    for draft, (accepted, reached) in enumerate(found, 1):
        say(f"draft {draft}: {accepted / max(reached, 1):.1%} accepted, of {reached:,} that were reached")
    say(f"{1 + sum(accepted for accepted, _ in found) / max(found[0][1], 1):.2f} tokens a step")


if __name__ == "__main__":
    main()
