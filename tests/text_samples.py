"""Small seeded reviews, and a sentence encoder with random weights to read them."""

import numpy as np
import pandas as pd

OPINIONS = {
    "bad": "awful broken dull poor useless worst",
    "good": "best fine great lovely perfect superb",
}
TOPICS = ("author book chapter novel plot story", "blender kettle knife oven pan toaster")
FILLER = "the a this is was and it i very for of to"
TINY_BERT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "max_position_embeddings": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def reviews(count=60, topic=0):
    generator = np.random.default_rng(topic)
    labels = np.resize(list(OPINIONS), count)

    def review(label):
        sources = ((OPINIONS[label], 3), (TOPICS[topic], 2), (FILLER, generator.integers(3, 9)))
        words = [word for pool, size in sources for word in generator.choice(pool.split(), size)]
        return " ".join(generator.permutation(words))

    return pd.DataFrame({"text": list(map(review, labels)), "label": labels})


def write_reviews(root):
    paths = root / "source.csv", root / "target.csv"
    for topic, path in enumerate(paths):
        reviews(topic=topic).to_csv(path, index=False)
    return paths


def write_encoder(folder, **sizes):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import BertConfig, BertModel

    words = f"[PAD] [UNK] [CLS] [SEP] query : {FILLER} {' '.join([*OPINIONS.values(), *TOPICS])}"
    vocabulary = {word: number for number, word in enumerate(words.split())}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    config = BertConfig(vocab_size=len(vocabulary), **TINY_BERT | sizes)
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
