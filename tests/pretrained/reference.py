"""Tiny random checkpoints that transformers writes, and its outputs for them."""

import numpy as np

from tests import needs

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
ENCODER = SIZES | {"intermediate_size": 24, "max_position_embeddings": 20}
TINY = {
    "Bert": ENCODER,
    "Roberta": ENCODER,
    "XLMRoberta": ENCODER,
    "DistilBert": SIZES | {"hidden_dim": 24, "max_position_embeddings": 20},
    "GPT2": SIZES | {"n_positions": 32, "bos_token_id": 1, "eos_token_id": 2},
    "Llama": ENCODER | {"max_position_embeddings": 32},
    "ViT": ENCODER | {"image_size": 8, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
}


def write(folder, family, head, **options):
    """Saves a model whose every weight, bias and statistic matters, and returns it."""
    transformers, torch = needs.library("transformers"), needs.library("torch")
    config = getattr(transformers, f"{family}Config")(**TINY[family] | options)
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if "running_var" in name else tensor.normal_(std=0.4)
    model.save_pretrained(folder)
    return model


def output(model, batch):
    """What fnn's model should give: logits, or else hidden states."""
    torch = needs.library("torch")
    tensors = {name: torch.tensor(np.asarray(x)) for name, x in batch.items()}
    tensors = {name: x if x.is_floating_point() else x.long() for name, x in tensors.items()}
    if model.config.model_type in ("gpt2", "llama"):  # as its own generate counts them
        tensors["position_ids"] = (tensors["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    with torch.no_grad():
        result = model(**tensors)
    if "start_logits" in result:
        return np.stack([result.start_logits, result.end_logits], -1)
    return result.get("logits", result.get("last_hidden_state")).numpy()


def greedy(model, batch, count):
    torch = needs.library("torch")
    tensors = {name: torch.tensor(x).long() for name, x in batch.items()}
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**tensors, max_new_tokens=count, **options).numpy()


def tokens(config, side="right"):
    """Three rows of different lengths, as the family's tokenizer would pad them."""
    rng = np.random.default_rng(0)
    mask = (np.arange(9) < np.array([[9], [4], [7]])).astype(np.int64)
    mask = mask if side == "right" else mask[:, ::-1].copy()
    ids = np.where(mask, rng.integers(5, 50, mask.shape), config.pad_token_id or 0)
    types = (
        {"token_type_ids": rng.integers(2, size=ids.shape)} if config.model_type == "bert" else {}
    )
    return {"input_ids": ids, "attention_mask": mask, **types}
