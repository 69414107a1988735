"""The heads that the scripts in bench/ write, on tiny shapes. Needs no network."""

import json
import sys

import pytest
import torch

import checkpoints
import draft_heads
import make_head
import make_model
import test_heads
from head_data import Target
from test_heads import IDS, drafts_of, errors, expected_logprobs, served_logprobs
from train_head import Eagle3

drafting, in_f32 = test_heads.drafting, test_heads.in_f32


@pytest.mark.parametrize("method", ["eagle3", "dflash", "mtp"])
def test_a_head_with_random_weights_drafts(drafting, tmp_path, monkeypatch, method):
    folder = tmp_path / "made"
    if method == "mtp":
        config = json.loads((make_model.SHAPES / "qwen3.5-9b.json").read_text())
        text = config["text_config"]
        text |= checkpoints.SHAPE | {"num_hidden_layers": 8, "layer_types": text["layer_types"][:8]}
        config["vision_config"] |= {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 256}
        config |= {
            f"{name}_token_id": 500 + index for index, name in enumerate(["image", "vision_start", "vision_end"])
        }
        (tmp_path / "shape.json").write_text(json.dumps(config))
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "shape.json"), str(folder)])
        make_model.main()
        head = draft_heads.Head(folder, {"method": method}, None)
    else:
        # Beside a shallower model, DFlash would cost too much to be run.
        target = checkpoints.write(tmp_path / "target", "qwen3", draft_heads.SHAPE | {"num_hidden_layers": 36})
        monkeypatch.setattr(sys, "argv", ["", method, str(target), str(folder)])
        make_head.main()
        head = draft_heads.Head(target, {"method": method, "model": str(folder)}, None)
    with drafting(head) as server:
        assert drafts_of(server, IDS[:8], max_tokens=12)[1]


@pytest.mark.usefixtures("in_f32")
def test_a_head_is_trained_with_the_arithmetic_that_it_is_served_with(drafting, tmp_path):
    target = draft_heads.write_target(tmp_path / "target", "qwen3")
    model = Target(str(target), torch.device("cpu"))
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    texts = model.reply(["One prompt", "A longer prompt"], torch.zeros(2), 24, deadline=float("inf"))
    trained = Eagle3(model, torch.arange(64, checkpoints.VOCAB), 64, texts)
    trained.save(tmp_path)

    def reference(outputs, tokens, drafts):
        ids = torch.tensor([tokens + drafts])
        taps = torch.zeros(1, ids.shape[1], 3 * draft_heads.HIDDEN)
        taps[:, : len(tokens)] = torch.cat([outputs.hidden_states[tap][:, : len(tokens)] for tap in (2, 4, 5)], -1)
        logits = torch.stack([own[0, len(tokens) - 2] for own in trained.unroll(ids, taps, len(drafts))])
        return draft_heads.spread(logits.float(), trained.maps)

    head, exact = draft_heads.Head(target, {"model": str(tmp_path)}, reference), draft_heads.load(target)
    with drafting(head) as server:
        reply, steps = drafts_of(server, IDS[:20], max_tokens=24)
    assert max(map(len, steps.values())) > 2
    expected = expected_logprobs(head, exact, IDS[:20], reply, steps)
    assert errors(served_logprobs(steps), expected).largest < test_heads.MEAN_ERROR
    # The replies that it trains on are the model's greedy ones, but for near-ties.
    logits = exact(texts.tokens).logits[:, :-1]
    shortfall = logits.amax(-1) - logits.gather(2, texts.tokens[:, 1:, None])[..., 0]
    assert texts.is_reply.sum(1).tolist() == [14, 9] and shortfall[texts.is_reply[:, 1:]].max() < 0.1
