"""The models of the sweep: the smallest variant of each architecture, with inputs that fit it."""

from collections import defaultdict
from functools import partial

import torch

# In the order in which they mark a small variant.
SIZE_WORDS = "zepto atto femto pico nano xxs xxt tiny mini micro xs _t _s small b0 _n 18 0 base"


def torchvision_models():
    from torchvision import models

    families = defaultdict(list)
    for name in models.list_models():
        builder = models.get_model_builder(name)
        if "quantization" not in builder.__module__:
            families[builder.__module__.removeprefix("torchvision.models.")].append(name)
    for family, names in families.items():
        task = family.rpartition(".")[0] or "classification"
        options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
        name = min(
            names, key=lambda name: models.get_model_weights(name).DEFAULT.meta["num_params"]
        )
        if family in ("googlenet", "inception"):
            options["init_weights"] = False
        if task == "detection" and "ssd" not in family:
            options |= {"min_size": 96, "max_size": 96, "box_detections_per_img": 4}
            options |= {"rpn_post_nms_top_n_train": 8, "rpn_post_nms_top_n_test": 8}
        yield task, name, partial(_torchvision, name, task, options)


def _size(build):
    with torch.device("meta"):
        try:
            return sum(parameter.numel() for parameter in build().parameters())
        except (NotImplementedError, RuntimeError):  # It computes its widths with tensors.
            return 0


def _torchvision(name, task, options):
    from torchvision.models import get_model

    model = get_model(name, **options)
    if task == "detection":
        target = {
            "boxes": torch.tensor([[8.0, 8.0, 56.0, 56.0]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
            "keypoints": torch.tensor([20.0, 20.0, 1.0]).repeat(1, 17, 1),
        }
        return model, (list(torch.rand(2, 3, 64, 64)), [target, dict(target)]), {}
    if task == "optical_flow":
        return model, tuple(torch.rand(2, 1, 3, 128, 128)), {"num_flow_updates": 2}
    if task == "video":
        whole = name.startswith(("mvit", "s3d"))
        return model, (torch.rand((1, 3, 16, 224, 224) if whole else (2, 3, 4, 64, 64)),), {}
    size = 299 if "inception" in name else 224 if name.startswith(("vit", "maxvit")) else 64
    return model, (torch.rand(2, 3, size, size),), {}


def timm_models():
    import timm

    for family in timm.list_modules():
        names = timm.list_models(module=family)
        likely = sorted(names, key=_size_rank)[:4]
        if likely:
            yield "classification", family, partial(_timm, likely)


def _size_rank(name):
    words = SIZE_WORDS.split()
    return next((rank for rank, word in enumerate(words) if word in name), len(words))


def _timm(names):
    import timm

    name = min(names, key=lambda name: _size(partial(timm.create_model, name)) or float("inf"))
    options = {"num_classes": 10}
    if _size(partial(timm.create_model, name)) > 100e6:  # Some families have only giants.
        options |= {"depth": 2} if _takes_depth(name) else {}
    model = timm.create_model(name, **options)
    config = model.pretrained_cfg
    shape = config["input_size"]
    if not config.get("fixed_input_size") and _runs(model, (shape[0], 96, 96)):
        shape = shape[0], 96, 96
    return model, (torch.rand(2, *shape),), {}


def _takes_depth(name):
    import timm

    try:
        return _size(partial(timm.create_model, name, depth=2)) > 0
    except TypeError:
        return False


def _runs(model, shape):
    try:
        with torch.no_grad():
            model(torch.rand(2, *shape))
    except Exception:
        return False
    return True


_SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 100,
    "intermediate_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 0}
_HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TRANSFORMERS = {
    "bert": {},
    "roberta": {},
    "distilbert": {},
    "deberta-v2": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 32, "ffn_dim": 64},
    "llama": {"num_key_value_heads": 2},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 2},
    "mamba": {"state_size": 4},
    "t5": {"d_kv": 16, "d_ff": 64, "decoder_start_token_id": 0},
    "bart": _SEQ2SEQ | _HEADS,
    "vit": {"image_size": 32, "patch_size": 8},
}


def transformers_models():
    for name, options in TRANSFORMERS.items():
        yield "language and vision", name, partial(_transformers, name, options)


def _transformers(name, options):
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(name, **(_SMALL | options))).train()
    if name == "vit":
        return model, (torch.rand(2, 3, 32, 32),), {}
    tokens = torch.randint(3, 100, (2, 8))
    return model, (tokens,), {"decoder_input_ids": tokens + 0} if name in ("t5", "bart") else {}


COLLECTIONS = {
    "torchvision": torchvision_models,
    "timm": timm_models,
    "transformers": transformers_models,
}
