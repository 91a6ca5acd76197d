"""Which layers of a model transformers will decode, and the entry of `config.json` that says so.

compressed-tensors decodes only PyTorch's linear layers and embeddings, which it finds by their
modules' names. Any other codes are silently used as weights. A checkpoint does not show what class
a layer has, or whether transformers renames it, so only kinds of model that are tested are taken.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_ENCODER_DECODERS = "bart", "marian", "mbart", "mt5", "t5", "whisper"
# In each of these, every name that `_LAYER` matches is a linear layer, and keeps its name. Mixtures
# of experts are missing because transformers fails to load them unless it can unpack their experts.
MODEL_TYPES = (
    *("bloom", "cohere", "cohere2", "exaone4", "falcon", "gemma", "gemma2", "gemma3_text", "glm"),
    *("glm4", "gpt_neox", "gptj", "granite", "llama", "ministral", "mistral", "olmo", "olmo2"),
    *("olmo3", "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2"),
    *("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"),
    *_ENCODER_DECODERS,
)
# These are the projections of attention and of feed-forward blocks. So embeddings and heads, which
# may be tied, stay floats, as do convolutions.
_LAYER = re.compile(
    r"(?P<stack>(?:.*\.)?(?:layers?|h|block))\.(?P<number>\d+)\.(?P<own>"
    r"(?:self_attn|encoder_attn|self_attention|attention|attn)\."
    r"(?:(?:[qkvo]|qkv|out)_(?:proj|lin)|query_key_value|dense|self\.(?:query|key|value))"
    r"|(?:attention\.output|intermediate|output)\.dense"
    r"|mlp\.(?:(?:gate|up|down|gate_up|c)_proj|c_fc|fc_in|fc_out|dense_h_to_4h|dense_4h_to_h)"
    r"|(?:mlp\.)?fc[12]|ffn\.lin[12]"
    r"|layer\.\d\.(?:(?:Self|EncDec)Attention\.[qkvo]|DenseReluDense\.w(?:i|i_0|i_1|o))"
    r")\.weight"
)
# transformers adds or drops these at the start of a name, to suit the class that loads the model.
_BASES = re.compile(r"^(?:model|transformer|gpt_neox|bert|roberta|distilbert|electra)\.")


def is_decoded(name: str) -> bool:
    """Whether this tensor of one of the `MODEL_TYPES` may be quantized."""
    return bool(_LAYER.fullmatch(name))


def describe_quantization(
    model_type: str, names: Iterable[str], block_size: int | None
) -> dict[str, Any]:
    """Return the `quantization_config` of a model in which just these tensors are quantized."""
    numbers = defaultdict[tuple[str, str], list[int]](list)
    for match in filter(None, map(_LAYER.fullmatch, names)):
        numbers[_BASES.sub("", match["stack"]), match["own"]].append(int(match["number"]))
    targets = [
        rf"re:(.*\.)?{re.escape(stack)}\.({'|'.join(map(str, sorted(each)))})\.{re.escape(own)}$"
        for (stack, own), each in sorted(numbers.items())
    ]
    scales = (
        {"strategy": "group", "group_size": block_size} if block_size else {"strategy": "channel"}
    )
    weights = {"num_bits": 8, "type": "int", "symmetric": True, **scales}
    group = {"targets": targets, "format": "int-quantized", "weights": weights}
    entry: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": [],
        "config_groups": {"group_0": group},
    }
    if model_type in _ENCODER_DECODERS:
        # The codes are otherwise decoded when the whole model is first called, and `generate`
        # calls the encoder before that.
        entry["dequantize"] = True
    return entry
