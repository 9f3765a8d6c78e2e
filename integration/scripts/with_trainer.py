"""A text classifier with Hugging Face's Trainer. --fault plants a lambda in one split."""

import argparse

import datasets
import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "the", "cat", "dog", "sat", "ran"]


def make_tokenizer():
    vocabulary = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    core = tokenizers.Tokenizer(vocabulary)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")


def main(args):
    tokenizer = make_tokenizer()
    texts = [" ".join(WORDS[2 + n // 7**at % 5] for at in range(3)) for n in range(64)]
    rows = datasets.Dataset.from_dict({"text": texts, "label": [n % 2 for n in range(64)]})
    rows = rows.map(lambda row: tokenizer(row["text"]), remove_columns="text")
    splits = dict(zip(("train", "val"), rows.train_test_split(16, seed=0).values(), strict=True))
    if args.fault:
        splits[args.fault] = splits[args.fault].with_transform(lambda batch: batch)
    if args.stream:
        splits["train"] = splits["train"].to_iterable_dataset(num_shards=4)
    config = transformers.BertConfig(
        vocab_size=len(WORDS), hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    settings = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        report_to="none",
        max_steps=6,
        eval_strategy="epoch",
        dataloader_num_workers=2,
        remove_unused_columns=False,
    )
    transformers.set_seed(0)
    transformers.Trainer(
        model := transformers.BertForSequenceClassification(config),
        settings,
        transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=splits["train"],
        eval_dataset=splits["val"],
    ).train()
    open("trained", "w").close()
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    parser.add_argument("--fault", choices=["train", "val"])
    parser.add_argument("--stream", action="store_true")
    main(parser.parse_args())
