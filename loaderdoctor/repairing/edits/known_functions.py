"""What of each library is known to act alike in a forked worker and in a spawned one.

No list of what differs can be whole, so any other name makes a repair unsafe. The lists are regular
expressions over full names, and each covers the members of what it matches. It runs in the
supervisor.
"""

import ast
import re
from collections.abc import Iterable

from loaderdoctor.repairing.edits.scopes import Scopes

_COMPUTING = (
    "abc|base64|bisect|cmath|collections|copy|dataclasses|datetime|enum|fnmatch|fractions|functools",
    "hashlib|heapq|itertools|math|numbers|operator|pathlib|re|statistics|string|struct|textwrap",
    "time|typing|typing_extensions|unicodedata|uuid|zlib|argparse|random",
    r"types\.SimpleNamespace|contextlib\.(closing|nullcontext|suppress)|threading\.R?Lock",
    r"os\.(path|sep|fspath|environ|getenv|getpid|cpu_count)|sys\.(argv|max\w+|float_info|platform)",
    r"numpy\.(?!get|set|ctypeslib|memmap|frombuffer|lib|save)\w+",
    r"scipy\.(fft|interpolate|linalg|ndimage|signal|spatial|special)",
    # These draw from a generator of OpenCV's, which nothing seeds in a worker.
    r"cv2\.(?!rand|kmeans|grabCut|imwrite|VideoWriter)\w+",
    r"torch\.(Generator|Size|device|dtype|bool|u?int\d*|long|b?float\d*|double|half)",
    r"torch\.nn\.Module|torch\.utils\.data\.(dataset\.)?(Iterable|Concat|Chain)?Dataset",
    r"torch\.utils\.data\.(dataset\.)?(Subset|random_split)|torch\.cuda\.is_available",
    r"torchvision\.transforms(\.v2|\.transforms)?\.(?!Linear)[A-Z]\w+",
    r"torchvision\.datasets(\.folder)?\.(ImageFolder|DatasetFolder|VisionDataset)",
    r"transformers\.\w+Tokenizer(Fast)?|vidaug\.augmentors",
)
_READING_FILES = (
    r"bz2|csv|glob|gzip|io|json|lzma|xml\.etree|yaml|h5py|soundfile\.(read|info)",
    r"pickle\.(loads?|\w+Error)",  # What a spawned worker dumps names the script __mp_main__.
    r"os\.(listdir|scandir|walk|stat)|scipy\.io|pandas\.(?!get_option|options)\w+",
)
_MAKING_TENSORS = (
    r"torch\.(\w*Tensor|fft|linalg|special|is_tensor|is_floating_point|no_grad)",
    r"torch\.(?!get_|set_|is_|save|backends|cuda|distributed|hub|jit|nn|utils|multipro)[a-z]\w*",
    r"torch\.nn\.(functional|utils\.rnn)|torch\.utils\.data\.(dataloader\.)?default_collate",
    r"torchvision\.(io|ops|transforms|tv_tensors)|torchaudio\.(load|info|functional|transforms)",
    "einops",
)
_MAKING_FOLDERS = (r"os\.(makedirs|mkdir|getcwd)",)


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"({'|'.join(patterns)})(\..+)?")


FOR_WORKERS = _any_of(
    *_COMPUTING,
    *_READING_FILES,
    *_MAKING_TENSORS,
    *_MAKING_FOLDERS,
    r"PIL|numpy\.(frombuffer|lib\.stride_tricks|save\w*)|cv2\.imwrite|os\.(abort|pread|replace)",
    r"torch\.utils\.data\.get_worker_info|warnings\.warn|traceback|sys\.std(out|err)",
)
"""It answers from its arguments, from files, or from a generator that PyTorch seeds."""

FOR_CONTENTS = _any_of(
    *_COMPUTING,
    *_READING_FILES,
    r"os\.getcwd|tempfile|tqdm|sklearn\.model_selection|multiprocessing\.(R?Lock|Value)",
    r"torch\.distributed\.(get_rank|get_world_size|is_available|is_initialized)",
    r"PIL\.Image\.(Resampling|[A-Z_]+)",
)
"""It gives no tensor, no shared memory and nothing whose pickle is known to be untrue."""

FOR_IMPORTS = _any_of(
    *_COMPUTING,
    *_READING_FILES,
    *_MAKING_TENSORS,
    *_MAKING_FOLDERS,
    r"PIL|warnings|sys\.(path|version\w*|modules|std(out|err))|signal|dotenv|matplotlib\.use",
    r"logging\.(getLogger|basicConfig|debug|info|warning|error)|numpy\.set\w+",
    r"torch\.(set_\w+|backends|nn|cuda\.(device_count|manual_seed\w*))",
    r"(torch\.)?multiprocessing\.set_sharing_strategy|resource|click|typer|hydra\.main|pytest",
)
"""It does no harm if each worker does it again."""


HELD_LIBRARIES = {
    *("numpy", "pandas", "scipy", "h5py", "cv2", "PIL"),
    *("torch", "torchvision", "transformers", "vidaug"),
}
"""A dataset may hold their objects. Another library's may ask its process for anything."""


def first_unknown(known: re.Pattern[str], nodes: Iterable[ast.AST], scopes: Scopes) -> str | None:
    """The full name of the first of the nodes that is a library's, and is not `known`."""
    for node in nodes:
        if not isinstance(scopes.parents.get(node), ast.Attribute):  # Only a whole name counts.
            for path in scopes.library_paths(node):
                if not known.fullmatch(path):
                    return path
    return None
