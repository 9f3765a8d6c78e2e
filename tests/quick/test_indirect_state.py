"""A repair is unsafe where a tensor, a set or a setting reaches workers by an indirect way."""

import pytest

from tests.quick.sample_programs import GUARD, in_training

READS_A_TENSOR = "def read(self, index): return torch.tensor(self.file[index])\n    "
TRIES_ITS_ARGUMENT = """
def can_load(batches):
    try:
        for _ in batches: break
    except Exception:
        return False
def main(rows): can_load(DataLoader(rows, num_workers=1))
"""


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        (
            "share Rows.rows",
            {
                "read": "self.rows[index].div_(2)",
                "method": READS_A_TENSOR + "def __init__(self): self.rows = [self.read(0)]",
            },
        ),
        (
            "share Rows.cache",
            {
                "read": "self.kept(index).div_(2)",
                "method": "def kept(self, i): self.cache[i] = torch.ones(1); return self.cache[i]",
            },
        ),
        (
            "a write to it",
            {
                "read": "self.batches[index]",
                "method": "def __init__(self): self.batches = [torch.ones(1)]",
                "bottom": in_training(
                    "for x in DataLoader(rows, batch_size=None): normalize(x, inplace=True)"
                ),
            },
        ),
        (
            "self.windows is a copy",
            {
                "method": "def __init__(self): self.windows = sliding_window_view(self.series, 8)",
                "bottom": "def add_noise(info): info.dataset.series += 1",
            },
        ),
        (
            "another order",
            {
                "read": "list(self.names.copy())",
                "method": "def __init__(self): self.names = set(a)",
            },
        ),
        ("isEnabledFor", {"read": "log.isEnabledFor(10)"}),
        ("getline", {"read": "linecache.getline('labels.txt', index)"}),
        ("cv2.randn", {"read": "cv2.randn(noise, 0, 1)"}),
        (
            "sets torch.autocast",
            {"top": "import torch", "bottom": "@torch.autocast()\ndef test(x):\n for _ in x: 0"},
        ),
        ("sets os.environ", {"bottom": in_training("os.environ.update(config)")}),
        (
            "sets scale",
            {
                "top": "def scale(x): return x",
                "read": "scale(index)",
                "bottom": GUARD + "\n    def scale(x): return 2 * x",
            },
        ),
        (
            "sets state.gain",
            {
                "top": "state = lambda: None",
                "read": "state.gain",
                "bottom": in_training("state.gain = 2"),
            },
        ),
        ("after an error", {"bottom": TRIES_ITS_ARGUMENT}),
        (
            "sets cfg.epoch",
            {
                "top": "class Config: pass",
                "read": "getattr(self.cfg, 'epoch', 0)",
                "bottom": in_training("cfg = Config; Rows(cfg); cfg.epoch = 1"),
            },
        ),
        (
            "sets options.gain",
            {
                "top": "options = namedtuple('Options', 'gain')\noptions.gain = 1",
                "read": "options.gain",
                "bottom": in_training("options.gain = 2"),
            },
        ),
        (
            "may change AUGMENT",
            {
                "top": "import other",
                "read": "other.AUGMENT['gain']",
                "other": "AUGMENT = {'gain': 1}",
                "bottom": in_training("getattr(other, section)[key] = 2"),
            },
        ),
        (
            "sets sys.modules",
            {"top": "import sys", "bottom": in_training("sys.modules['config'] = large")},
        ),
        (
            "sets accelerator.autocast",
            {"bottom": in_training("with accelerator.autocast(): list(loader)")},
        ),
        ("lacks what log.level", {"top": "log = getLogger()", "read": "log.level"}),
        ("lacks what is_grad_enabled", {"read": "torch.is_grad_enabled()"}),
        (
            "share the model",
            {"bottom": in_training("model.eval(); Loader(rows, collate_fn=Labels(model))")},
        ),
        (
            "share the model",
            {"bottom": in_training("model.eval(); saved = model.state_dict(); Rows(saved['w'])")},
        ),
        ("makes ENCODER anew", {"top": "ENCODER = nn.LSTM(4, 4)", "read": "ENCODER(index)"}),
    ],
)
def test_state_that_reaches_workers_indirectly(expected, code, warning_for):
    assert expected in warning_for(**code)
