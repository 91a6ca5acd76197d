"""What `test_transformers.py` runs in the environment that has PyTorch. It prints JSON.

python transformers_side.py make ROOT TYPE...     writes a tiny random model of each type
python transformers_side.py compare ROOT NAME...  compares ROOT/NAME with ROOT/NAME-int8
python transformers_side.py loss FOLDER...        gives each language model's loss on a text
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf

TEXT = (
    "A matrix that is too large for memory can be cut into tiles. Each tile is read from the disk "
    "when it is needed, and the result is written back as soon as it is complete. If the power "
    "fails, the work starts again from the last tile that was saved. The river froze early that "
    "winter, and the children of the village walked across it to school every morning."
)
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "dim", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "ffn_hidden_size"], 64),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["vocab_size", "decoder_vocab_size"], 96),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    **{"head_dim": 16, "d_kv": 16, "rotary_dim": 8, "max_source_positions": 8},
}


def make(root, kind):
    usual = tf.AutoConfig.for_model(kind)
    names = {usual.attribute_map.get(name, name): size for name, size in SIZES.items()}
    config = tf.AutoConfig.for_model(kind, **{n: s for n, s in names.items() if n in vars(usual)})
    heads = tf.AutoModelForSeq2SeqLM, tf.AutoModelForSpeechSeq2Seq, tf.AutoModelForMaskedLM
    head = next((h for h in heads if type(config) in h._model_mapping), tf.AutoModelForCausalLM)
    torch.manual_seed(0)
    head.from_config(config).save_pretrained(root / kind)
    # A checkpoint without a head has shorter names.
    tf.AutoModel.from_config(config).save_pretrained(root / f"{kind}-base")
    return head.__name__


def run(folder, loader):
    torch.manual_seed(0)
    model, tokens = loader.from_pretrained(folder), torch.arange(3, 11)[None]
    inputs = {"input_ids": tokens}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.ones(1, model.config.num_mel_bins, 16)}
    if model.config.is_encoder_decoder:
        model.get_encoder()(**inputs)  # This is how `generate` begins.
        inputs["decoder_input_ids"] = tokens
    return model(**inputs)[0], model.state_dict()


def compare(root, name):
    """Return the relative errors of the output and of the worst weight, with a head or without."""
    own = tf.AutoConfig.from_pretrained(root / name.removesuffix("-base")).architectures[0]
    errors = []
    for loader in getattr(tf, own), tf.AutoModel:
        (exact, weights), (found, decoded) = (run(root / n, loader) for n in (name, f"{name}-int8"))
        # A head that the checkpoint lacks is random.
        is_whole = loader is tf.AutoModel or not name.endswith("-base")
        pairs = [(found, exact)] * is_whole + [
            (decoded[key], weights[key])
            for key in weights
            if any(part.isdigit() for part in key.split("."))
        ]
        errors += [float((a - b).norm() / b.norm()) for a, b in pairs if b.any()]
    return max(errors)


def measure_loss(folder):
    tokens = tf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return float(tf.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    with torch.no_grad():
        if command == "loss":
            results = list(map(measure_loss, arguments))
        else:
            action = make if command == "make" else compare
            results = {name: action(Path(arguments[0]), name) for name in arguments[1:]}
    print(json.dumps(results))
