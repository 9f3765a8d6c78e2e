import sys

import datasets
import tokenizers
import transformers

WORDS = ["[PAD]", "[UNK]", "the", "cat", "dog", "sat", "ran"]


def main():
    vocabulary = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    core = tokenizers.Tokenizer(vocabulary)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    texts = [" ".join(WORDS[2 + n % 3 : 5 + n % 2]) for n in range(32)]
    rows = datasets.Dataset.from_dict({"text": texts, "label": [n % 2 for n in range(32)]})
    rows = rows.map(lambda row: tokenizer(row["text"]))
    padding = transformers.DataCollatorWithPadding(tokenizer)
    config = transformers.BertConfig(
        vocab_size=len(WORDS), hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments("output", use_cpu=True, report_to="none"),
        (lambda batch: padding(batch)) if "--faulty" in sys.argv else padding,
        rows,
    ).train()


if __name__ == "__main__":
    main()
