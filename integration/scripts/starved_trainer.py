"""A small BERT under Hugging Face's Trainer, on slow storage. It prints its samples a second."""

import argparse
import time

import torch
import transformers

BATCH = 8


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.008)
        return {"input_ids": torch.randint(100, (32,)), "labels": index % 2}


class StepTimes(transformers.TrainerCallback):
    def __init__(self):
        self.ended_at = []

    def on_step_end(self, *arguments, **keywords):
        self.ended_at.append(time.perf_counter())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--prefetch-factor", type=int)
    parser.add_argument("--accumulate", type=int, default=12)
    parser.add_argument("--steps", type=int, default=14)
    args = parser.parse_args()
    torch.set_num_threads(1)
    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=512,
    )
    settings = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=args.accumulate,
        dataloader_num_workers=args.workers,
        dataloader_prefetch_factor=args.prefetch_factor,
    )
    model, times = transformers.BertForSequenceClassification(config), StepTimes()
    transformers.Trainer(model, settings, train_dataset=Texts(), callbacks=[times]).train()
    _, first, *later = times.ended_at
    print(len(later) * args.accumulate * BATCH / (later[-1] - first))
