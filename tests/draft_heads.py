"""Small random draft heads in their published layouts, each with its arithmetic in PyTorch.

A reference gets the target's outputs for a text, the tokens up to the newest, and the drafts that followed. It returns
each draft's logits. It keeps no cache, and counts positions as the head's authors do.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

import checkpoints
from checkpoints import VOCAB

HIDDEN, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 64, 8, 4, 2, 32
EPS, THETA = 1e-6, 5e4
SHAPE = {"hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": LAYERS, "rms_norm_eps": EPS}
# Every token goes to all experts: rounding flips a near-tie between two, and a flip looks like a fault.
QWEN = {"head_dim": HEAD_DIM, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "tie_word_embeddings": True}
QWEN_MOE = QWEN | {"num_experts": 2, "num_experts_per_tok": 2, "tie_word_embeddings": False}
QWEN_MOE |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
GLM = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = GLM | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": HEADS}
WINDOW = 24
GEMMA = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "hidden_size_per_layer_input": 0}
GEMMA |= {"vocab_size_per_layer_input": 0}
TARGETS = {
    "qwen3": {"head_dim": HEAD_DIM},
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "glm4_moe": GLM | {"head_dim": HEAD_DIM, "use_qk_norm": True},
    "glm4_moe_lite": LATENT,
    "gemma4_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"] * 4, "num_kv_shared_layers": 2},
}


@dataclass
class Head:
    target: Path
    # For --speculative-config.
    config: dict[str, str]
    reference: Callable[..., torch.Tensor]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()


def write_target(folder, family):
    return checkpoints.write(folder, family, SHAPE | TARGETS[family])


def random_tensors(shapes):
    """A gain for each number, and a matrix for each pair."""

    def tensor(shape):
        return torch.randn(shape) / 4 + 1.25 if isinstance(shape, int) else torch.randn(shape) * shape[1] ** -0.5

    return {name: tensor(shape).bfloat16() for name, shape in shapes.items()}


def write_head(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return {name: values.float() if values.is_floating_point() else values for name, values in tensors.items()}


def norm(x, gain):
    return functional.rms_norm(x, gain.shape, gain.float(), EPS)


def chain(tokens, drafts, states, step):
    """Position i takes the state of token i, and token i + 1. A draft's state is the head's own."""
    logits = []
    for count in range(len(drafts)):
        own, state = step(torch.tensor(tokens[1:] + drafts[:count]), states)
        logits.append(own)
        states = torch.cat([states, state[None]])
    return torch.stack(logits)


def mtp(folder, family):
    """The layer and the last norm are those of a one-layer model of the family, which transformers computes."""
    source = write_target(folder / "source", family)
    is_qwen = family.startswith("qwen")
    kinds = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    kinds |= {"mlp_layer_types": ["sparse"]} if family == "glm4_moe_lite" else {}
    checkpoints.write_weights(folder / "layer", family, SHAPE | TARGETS[family] | kinds | {"num_hidden_layers": 1})
    own = random_tensors({"enorm": HIDDEN, "hnorm": HIDDEN, "eh_proj": (HIDDEN, 2 * HIDDEN)})
    if is_qwen:
        names = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "eh_proj": "mtp.fc"}
        moves = {"model.layers.0.": "mtp.layers.0.", "model.norm.": "mtp.norm."}
    else:
        scope = f"model.layers.{LAYERS}."
        names = {name: scope + name for name in own}
        moves = {"model.layers.0.": scope, "model.norm.": scope + "shared_head.norm."}
    tensors = load_file(source / "model.safetensors") | {f"{names[name]}.weight": own[name] for name in own}
    for name, values in load_file(folder / "layer/model.safetensors").items():
        name = name.replace("language_model.", "")
        tensors |= {name.replace(old, new): values for old, new in moves.items() if name.startswith(old)}
    target, layer = load(source), load(folder / "layer").model

    def step(ids, states):
        gains = [own[name].float() + is_qwen for name in ("enorm", "hnorm")]
        both = torch.cat([norm(target.model.embed_tokens(ids), gains[0]), norm(states, gains[1])], -1)
        state = layer(inputs_embeds=(both @ own["eh_proj"].float().T)[None], use_cache=False).last_hidden_state[0, -1]
        return target.lm_head(state), state

    def reference(outputs, tokens, drafts):
        return chain(tokens, drafts, outputs.hidden_states[-1][0, : len(tokens) - 1], step)

    return Head(checkpoints.edit(source, folder / "target", tensors=tensors), {}, reference)


LAYER = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
LAYER |= {"head_dim": HEAD_DIM, "rms_norm_eps": EPS, "rope_theta": THETA, "max_position_embeddings": 2048}
LAYER |= {"vocab_size": VOCAB}


def layer_shapes(scope, inputs, has_head_norms):
    shapes = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    shapes |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD_DIM, inputs) for name in "kv"}
    shapes |= {"self_attn.q_proj": (HEADS * HEAD_DIM, inputs), "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM)}
    shapes |= {"mlp.gate_proj": (96, HIDDEN), "mlp.up_proj": (96, HIDDEN), "mlp.down_proj": (HIDDEN, 96)}
    shapes |= {f"self_attn.{name}_norm": HEAD_DIM for name in "qk" if has_head_norms}
    return {f"{scope}{name}.weight": shape for name, shape in shapes.items()}


def layer_of(tensors, scope):
    own = {name: values for name, values in tensors.items() if name.startswith(scope)}
    return {name.split(".")[-2]: values for name, values in own.items()}


def attention(w, queries, context, is_causal, window=None):
    """The queries are at the last positions of the context."""

    def heads(x, name):
        x = (x @ w[f"{name}_proj"].T).unflatten(-1, (-1, HEAD_DIM))
        return (norm(x, w[f"{name}_norm"]) if f"{name}_norm" in w else x).transpose(0, 1)

    def rotate(x):
        positions = torch.arange(len(context))[-x.shape[1] :, None]
        angles = positions * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    q, k, v = rotate(heads(queries, "q")), rotate(heads(context, "k")), heads(context, "v")
    seen = torch.ones(len(queries), len(context), dtype=torch.bool)
    seen = seen.tril().triu(1 - (window or len(context))) if is_causal else seen
    mixed = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1) @ w["o_proj"].T


def add_mlp(w, x):
    h = norm(x, w["post_attention_layernorm"])
    return x + (functional.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T


def some_tokens(count):
    """The tensors of a smaller vocabulary."""
    tokens = torch.randperm(VOCAB)[:count].sort().values
    return {"d2t": tokens - torch.arange(count), "t2d": torch.isin(torch.arange(VOCAB), tokens)}


def spread(logits, tensors):
    if "d2t" not in tensors:
        return logits
    full = torch.full((*logits.shape[:-1], VOCAB), -torch.inf, dtype=logits.dtype)
    full[..., torch.arange(logits.shape[-1]) + tensors["d2t"]] = logits
    return full


def eagle3(folder, is_of_speculators, window=None):
    """Its authors' layout, or that of the `speculators` library with each of its options."""
    target = write_target(folder / "target", "qwen3")
    scope, taps = ("layers.0.", [1, 3, 7]) if is_of_speculators else ("midlayer.", [2, LAYERS // 2, LAYERS - 3])
    shapes = layer_shapes(scope, 2 * HIDDEN, is_of_speculators) | {f"{scope}hidden_norm.weight": HIDDEN}
    shapes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "norm.weight": HIDDEN, "lm_head.weight": (448, HIDDEN)}
    config = LAYER | {"model_type": "llama", "num_hidden_layers": 1}
    config |= {"sliding_window": window, "layer_types": ["sliding_attention"]} if window else {}
    if is_of_speculators:
        shapes |= {"embed_tokens.weight": (VOCAB, HIDDEN), "input_norm.weight": 3 * HIDDEN}
        shapes |= {f"fc_norm.{tap}.weight": HIDDEN for tap in range(3)}
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config | {"model_type": "qwen3"}}
        config |= {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_fc": True, "fc_norm": True}
        config |= {"norm_output": True, "target_hidden_size": None}
    else:
        config |= {"architectures": ["LlamaForCausalLM"]}
    all_ = write_head(folder / "head", config | {"draft_vocab_size": 448}, random_tensors(shapes) | some_tokens(448))
    w, table = layer_of(all_, scope), all_.get("embed_tokens.weight", load(target).model.embed_tokens.weight)

    def step(ids, states):
        normed = norm(states, w["hidden_norm"])
        both = torch.cat([norm(table[ids], w["input_layernorm"]), normed], -1)
        x = add_mlp(w, (normed if is_of_speculators else states) + attention(w, both, both, True, window))[-1]
        output = norm(x, all_["norm.weight"])
        return spread(output @ all_["lm_head.weight"].T, all_), output if is_of_speculators else x

    def reference(outputs, tokens, drafts):
        x = torch.cat([outputs.hidden_states[tap][0, : len(tokens) - 1] for tap in taps], -1)
        if is_of_speculators:
            parts = norm(x, all_["input_norm.weight"]).chunk(3, -1)
            x = torch.cat([norm(part, all_[f"fc_norm.{tap}.weight"]) for tap, part in enumerate(parts)], -1)
        return chain(tokens, drafts, x @ all_["fc.weight"].T, step)

    return Head(
        target, {"model": str(folder / "head")} | ({} if is_of_speculators else {"method": "eagle3"}), reference
    )


def block(folder, method):
    """DFlash with the target's output head, or DSpark with a smaller one of its own."""
    target = write_target(folder / "target", "qwen3")
    is_dspark, left, mask = method == "dspark", [0, 3, 6], 7
    shapes = layer_shapes("layers.0.", HIDDEN, True) | layer_shapes("layers.1.", HIDDEN, True)
    shapes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "hidden_norm.weight": HIDDEN, "norm.weight": HIDDEN}
    config = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "block_size": 5, "num_target_layers": LAYERS}
    settings = {"mask_token_id": mask, "target_layer_ids": left}
    if is_dspark:
        shapes |= {"lm_head.weight": (448, HIDDEN), "confidence_head.proj.weight": (1, HIDDEN)}
        shapes |= {"markov_head.markov_w1.weight": (VOCAB, 8), "markov_head.markov_w2.weight": (448, 8)}
        config |= settings | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "draft_vocab_size": 448}
    else:
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": settings}
    all_ = write_head(folder / "head", config, random_tensors(shapes) | (some_tokens(448) if is_dspark else {}))
    model = load(target)

    def reference(outputs, tokens, drafts):
        context = torch.cat([outputs.hidden_states[layer + 1][0, : len(tokens) - 1] for layer in left], -1)
        context = norm(context @ all_["fc.weight"].T, all_["hidden_norm.weight"])
        x = model.model.embed_tokens(torch.tensor([tokens[-1]] + [mask] * (len(drafts) - is_dspark)))
        for w in (layer_of(all_, "layers.0."), layer_of(all_, "layers.1.")):
            h = norm(x, w["input_layernorm"])
            x = add_mlp(w, x + attention(w, h, torch.cat([context, h]), is_causal=False))
        x = norm(x, all_["norm.weight"])
        if not is_dspark:
            return model.lm_head(x[1:])
        bias = all_["markov_head.markov_w1.weight"][[tokens[-1], *drafts[:-1]]] @ all_["markov_head.markov_w2.weight"].T
        return spread(x @ all_["lm_head.weight"].T + bias, all_)

    return Head(target, {"method": method, "model": str(folder / "head")}, reference)


def assistant(folder, has_clusters):
    """transformers computes it."""
    target = write_target(folder / "target", "gemma4_text")
    text = checkpoints.SHAPE | GEMMA | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"]}
    clusters = {"use_ordered_embeddings": has_clusters, "num_centroids": 16, "centroid_intermediate_top_k": 15}
    head = Gemma4AssistantForCausalLM(Gemma4AssistantConfig(text_config=text, backbone_hidden_size=HIDDEN, **clusters))
    for name, values in head.named_parameters():
        values.data = random_tensors({name: len(values) if values.dim() == 1 else values.shape})[name].float()
        values.data *= len(values) ** -0.5 if "q_norm" in name else 1
    for name, values in head.named_buffers():
        if name.endswith("token_ordering"):
            values.copy_(torch.randperm(VOCAB))
        elif name.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
    head.eval().save_pretrained(folder / "head")
    embed = load(target).model.embed_tokens

    def reference(outputs, tokens, drafts):
        newest = len(tokens) - 1
        seen = {"full_attention": slice(newest), "sliding_attention": slice(max(newest + 1 - WINDOW, 0), newest)}
        shared = {kind: [both[:, :, keys] for both in outputs.shared_kv_states[kind]] for kind, keys in seen.items()}
        state, logits = outputs.hidden_states[-1][:, newest - 1 : newest], []
        for token in [tokens[-1], *drafts[:-1]]:
            both = torch.cat([embed(torch.tensor([[token]])), state], -1)
            result = head(inputs_embeds=both, position_ids=torch.tensor([[newest]]), shared_kv_states=shared)
            state, own = result.last_hidden_state, result.logits[0, 0]
            # It gives the tokens of the other clusters one logit, below all the rest.
            logits.append(own.masked_fill(own == own.min(), -torch.inf) if has_clusters else own)
        return torch.stack(logits)

    return Head(target, {"method": "mtp", "model": str(folder / "head")}, reference)


KINDS = {
    "mtp-qwen3.5": lambda folder: mtp(folder, "qwen3_5_text"),
    "mtp-qwen3.5-moe": lambda folder: mtp(folder, "qwen3_5_moe_text"),
    "mtp-qwen3-next": lambda folder: mtp(folder, "qwen3_next"),
    "mtp-deepseek": lambda folder: mtp(folder, "deepseek_v3"),
    "mtp-glm": lambda folder: mtp(folder, "glm4_moe"),
    "mtp-glm-lite": lambda folder: mtp(folder, "glm4_moe_lite"),
    "eagle3": lambda folder: eagle3(folder, is_of_speculators=False),
    "eagle3-speculators": lambda folder: eagle3(folder, is_of_speculators=True),
    "eagle3-sliding": lambda folder: eagle3(folder, is_of_speculators=True, window=WINDOW),
    "dflash": lambda folder: block(folder, "dflash"),
    "dspark": lambda folder: block(folder, "dspark"),
    "assistant": lambda folder: assistant(folder, has_clusters=False),
    "assistant-clusters": lambda folder: assistant(folder, has_clusters=True),
}
