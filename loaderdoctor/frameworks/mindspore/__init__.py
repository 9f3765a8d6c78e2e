"""The adapter for MindSpore's GeneratorDataset, with the stages that follow it."""
