"""The help topics that come with Python, cut into token sequences."""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer


class Reference(torch.utils.data.Dataset):
    """Every tenth topic is held out. Topics quote each other, so shared paragraphs are dropped."""

    def __init__(self, tokenizer, split, length, limit=None):
        paragraphs = {"train": {}, "val": {}}
        for number, name in enumerate(sorted(topics)):
            part = paragraphs["val" if number % 10 == 0 else "train"]
            part.update(
                dict.fromkeys(" ".join(text.split()) for text in topics[name].split("\n\n"))
            )
        chosen = [
            text for text in paragraphs[split] if split == "val" or text not in paragraphs["val"]
        ]
        encode = AutoTokenizer.from_pretrained(tokenizer)
        tokens = torch.tensor(encode("\n".join(chosen), verbose=False)["input_ids"])
        self.sequences = tokens[: len(tokens) // length * length].view(-1, length)[:limit]

    def __len__(self):
        return len(self.sequences)

    def __getitem__(self, index):
        return {"input_ids": self.sequences[index], "labels": self.sequences[index]}
