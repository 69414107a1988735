"""Small random embedders, rerankers and classifiers, as transformers and sentence-transformers save them."""

import json
import re
import string
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

LICENSE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
TEXTS = ["a", "What is a patent?", "Größe, naïve café: 東京!", LICENSE[:70], LICENSE[900:1130], LICENSE[3000:3150]]
QUERY = "Who may grant a licence?"
LIMIT = 320
# Of sentence-transformers' vectors. Other platforms round activations to bf16.
LEAST_COSINE = {"cpu": 0.9999}
LEAST_COSINE_ELSEWHERE = 0.999

SHAPE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 1024, "pad_token_id": 1}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 2}
DECODER = {"num_key_value_heads": 1, "head_dim": 64}
CONFIGS = {
    "bert": {"num_attention_heads": 4},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": DECODER,
    "llama": DECODER,
    "gemma3_text": DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 32, "query_pre_attn_scalar": 64}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}
SPECIAL = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
FRAMES = {
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A </s>", "$A $B </s>"),
    "llama": ("<s> $A", "<s> $A <s> $B"),
}


def tokenizer_for(family, is_framed=True):
    """It has about a token for each letter."""
    if family == "bert":
        letters = list(string.ascii_lowercase + string.digits)
        words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{it}" for it in letters), *".,:?!"]
        return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, model_max_length=LIMIT)
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    if is_framed:
        single, pair = FRAMES.get(family, ("<s> $A </s>", "<s> $A </s> $B </s>"))
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", model_max_length=LIMIT
    )


def write(folder, family, head="", tokenizer=None, **config):
    """A model in which every feature moves the result. `head` is the end of the name of transformers' class."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | CONFIGS[family] | config)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for name, values in model.named_parameters():
        if re.search(r"[nN]orm\.weight", name):
            values.data.normal_(0 if family == "gemma3_text" else 1, 0.2)
        elif name.endswith("bias"):
            values.data.normal_(0, 0.1)
        else:
            values.data.normal_(0, values.shape[-1] ** -0.5)
        values.data.copy_(values.bfloat16())
    model.save_pretrained(folder)
    (tokenizer or tokenizer_for(family)).save_pretrained(folder)
    return folder


def write_embedder(folder, family, modes, *layers, include_prompt=True, **settings):
    body = Transformer(str(write(folder / "body", family)))
    pooling = Pooling(SHAPE["hidden_size"], modes, include_prompt=include_prompt)
    SentenceTransformer(modules=[body, pooling, *layers], device="cpu", **settings).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def embed(server, inputs, **fields):
    data = server.post("/v1/embeddings", input=inputs, **fields)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def score(server, query, documents, **fields):
    return np.array(
        [item["score"] for item in server.post("/score", queries=query, documents=documents, **fields)["data"]]
    )


def refused(server, route, status=400, **body):
    """The message."""
    with pytest.raises(urllib.error.HTTPError) as error:
        server.post(route, **body)
    message = json.load(error.value)["error"]["message"]
    assert error.value.code == status, message
    return message


def cosines(a, b):
    """Of each row of `a` with each of `b`."""
    a, b = (np.float64(rows) / np.linalg.norm(np.float64(rows), axis=1, keepdims=True) for rows in (a, b))
    return a @ b.T


def assert_same_vectors(ours, theirs, platform):
    """They point the same way, are as long, and are nearer to each other than to any other text's."""
    assert ours.shape == theirs.shape
    both = cosines(ours, theirs)
    print(f"least cosine {both.diagonal().min():.7f}")
    assert both.diagonal().min() >= LEAST_COSINE.get(platform, LEAST_COSINE_ELSEWHERE)
    assert both.argmax(axis=1).tolist() == list(range(len(ours)))
    assert np.linalg.norm(ours, axis=1) == pytest.approx(np.linalg.norm(theirs, axis=1), rel=0.01)


def assert_same_logits(ours, theirs, platform):
    """They are as near as two vectors of that cosine, if their values are about 1, as a random head's are."""
    distance = (2 * (1 - LEAST_COSINE.get(platform, LEAST_COSINE_ELSEWHERE))) ** 0.5
    assert np.shape(ours) == np.shape(theirs)
    assert np.sqrt(np.mean(np.square(np.subtract(ours, theirs)))) <= distance < np.ptp(theirs) / 4, (ours, theirs)
