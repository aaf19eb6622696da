"""A tiny Hugging Face language model, and texts whose numbers of labels differ."""

import faults
import torch

LENGTH, VOCABULARY = 33, 24


def model():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


class Texts(torch.utils.data.Dataset):
    """Sample i has `labelled[i]` tokens to predict, at its end."""

    def __init__(self, labelled):
        generator = torch.Generator().manual_seed(len(labelled))
        self.tokens = torch.randint(VOCABULARY, (len(labelled), LENGTH), generator=generator)
        self.labelled = labelled

    def __len__(self):
        return len(self.labelled)

    def __getitem__(self, index):
        faults.reach(f"text-{index}")
        labels = self.tokens[index].clone()
        labels[: LENGTH - self.labelled[index]] = -100
        return {"input_ids": self.tokens[index], "labels": labels}


def step(model, batch):
    """Computes the loss itself, and says what that is a mean over."""
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    total = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
    count = (labels != -100).sum()
    return {"loss": total / count.clamp(min=1), "mean_over": count}
