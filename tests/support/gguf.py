"""A tiny random model for llama.cpp, whose tokens are bytes."""

import numpy as np

from support.tools import library

SHAPES = {
    **dict.fromkeys(["token_embd", "output"], (259, 64)),
    **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (64,)),
    **{f"blk.0.attn_{name}": (64, 64) for name in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{name}": (64, 64) for name in ("gate", "up", "down")},
}


def saved_gguf(path):
    writer = library("gguf").GGUFWriter(path, "llama")
    for setting, value in {
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 64,
        "block_count": 1,
        "head_count": 2,
        "layer_norm_rms_eps": 1e-5,
        "tokenizer_model": "llama",
        "token_list": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
        "token_scores": [0.0] * 259,
        "token_types": [2, 3, 3] + [6] * 256,
        "add_space_prefix": False,
        "chat_template": "{% for each in messages %}<{{ each.content }}>{% endfor %}",
    }.items():
        getattr(writer, f"add_{setting}")(value)
    random = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return str(path)
