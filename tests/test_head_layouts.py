"""A head drafts alike under each config that trainers publish for it. Needs no network."""

import dataclasses
from pathlib import Path

import pytest
from safetensors.torch import load_file

import checkpoints
import test_heads
from draft_heads import LAYER
from test_heads import IDS, drafts_of

head, drafting = test_heads.head, test_heads.drafting

# The library saves every field, and the last one concerns sliding layers alone.
SPECULATORS = {"transformer_layer_config": LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}}
SPECULATORS |= dict.fromkeys([*LAYER, "target_layer_ids", "dflash_config", "num_hidden_layers"])
SPECULATORS |= {"aux_hidden_state_layer_ids": [1, 4, 7], "mask_token_id": 7, "sliding_window_non_causal": False}
DEEPSPEC = {"architectures": ["Qwen3Eagle3Model"], "speculators_model_type": None}
DEEPSPEC |= {"eagle_aux_hidden_state_layer_ids": None, "target_layer_ids": [0, 2, 6]}


@pytest.fixture
def drafts(drafting):
    def drafts(head, **config):
        with drafting(dataclasses.replace(head, config=head.config | config)) as server:
            steps = drafts_of(server, IDS[:20], max_tokens=12)[1]
        assert steps
        return steps

    return drafts


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eagle3", {"num_hidden_layers": 40, "sliding_window": 4, "eagle_aux_hidden_state_layer_ids": []}),
        ("eagle3-speculators", DEEPSPEC),
        ("dflash", SPECULATORS | {"speculators_model_type": "dflash"}),
        ("dspark", SPECULATORS | {"speculators_model_type": "dspark", "sample_from_anchor": True}),
    ],
)
def test_another_trainers_config_gives_the_same_drafts(head, drafts, tmp_path, kind, changes):
    head = head(kind)
    folder = checkpoints.edit(head.config["model"], tmp_path / "head", changes)
    assert drafts(head, model=str(folder)) == drafts(head)


def test_dspark_of_rank_zero_is_a_dflash_head_whose_slots_predict_the_next_token(head, drafts, tmp_path):
    head = head("dspark")
    source = Path(head.config["model"])
    tensors = load_file(source / "model.safetensors")
    zeros = {name: values * 0 for name, values in tensors.items() if "markov" in name}
    silent = checkpoints.edit(source, tmp_path / "silent", tensors=tensors | zeros)
    others = {name: values for name, values in tensors.items() if name not in zeros}
    bare = checkpoints.edit(source, tmp_path / "bare", {"markov_rank": 0}, others)
    assert drafts(head, model=str(bare), method="dflash") == drafts(head, model=str(silent))
