"""Small tokenizers of both kinds, and model folders that hold no weights."""

import json
from functools import cache

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from steady_tokenizer.vocabulary import Vocabulary

CONTROLS = ["<s>", "</s>", "<|end|>"]
START, END, END_OF_TURN = range(3)
CORPUS = ["the cat sat on the mat, and then the dog ate the hat", "naïve café 你好 hello world"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}


@cache
def byte_level_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=CONTROLS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


@cache
def sentencepiece_json():
    """Laid out as Llama 2's is."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    pieces = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrst"]
    pieces += ["".join(pair) for pair in merges]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    return tokenizer.to_str()


BYTE_LEVEL = Vocabulary(byte_level_json(), CONFIG)
SENTENCEPIECE = Vocabulary(sentencepiece_json(), CONFIG)


def with_tokens(tokenizer_json, special=(), plain=()):
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return tokenizer.to_str()


def write_text_files(folder, generation=None, config=None, tokenizer_json=None):
    """All that the tokenizer service reads of a model."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json or byte_level_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    (folder / "config.json").write_text(json.dumps(config or {"eos_token_id": END_OF_TURN}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder
