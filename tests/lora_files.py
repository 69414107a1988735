"""Random LoRA adapters, written by PEFT."""

import json
import shutil

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def everything(model):
    """The settings that target each linear layer, table, router and stack of experts that PEFT can."""
    modules, parameters = [], []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            # PEFT refuses this one.
            if not (model.config.model_type == "nemotron_h" and name.endswith("out_proj")):
                modules.append(name)
        elif "conv" not in name:
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{key}" for key, values in own if values.ndim > 1 and not key.endswith("bias")]
    return {"target_modules": modules, "target_parameters": parameters or None}


def write(base, folder, seed=0, loader=AutoModelForCausalLM, only="", **settings):
    """Each update is about a third of the size of its matrix. Those whose names lack `only` stay untrained."""
    torch.manual_seed(seed)
    model = loader.from_pretrained(base, dtype=torch.float32)
    targets = {} if "target_modules" in settings else everything(model)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | targets | settings))
    for name, values in model.named_parameters():
        if "lora_A" in name:
            values.data.normal_(0, values.shape[-1] ** -0.5)
        elif "lora_embedding_A" in name:
            values.data.normal_(0, 1 / 16)
        elif "lora_" in name and only in name:
            values.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    # PEFT shortens these names, and may then take a shared expert's for those of the others when it loads them.
    if targets:
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | targets))
    return folder


def edit(source, folder, config=None, change=lambda tensors: tensors):
    """A copy of an adapter, with fields of its config replaced, or with other tensors."""
    shutil.copytree(source, folder)
    (folder / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | (config or {})))
    tensors = change(load_file(source / WEIGHTS))
    save_file({name: values.contiguous().clone() for name, values in tensors.items()}, folder / WEIGHTS)
    return folder
