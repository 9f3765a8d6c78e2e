"""The parameters by which libraries' native functions are given a file.

It runs in a session and in every Python that the session starts.
"""

from typing import NamedTuple

from loaderdoctor.private_files.native_paths import FILL, LIST, READ, REPLACE, UPDATE


class PathParameter(NamedTuple):
    """The parameter of a native function that names a file, and what is done to that file."""

    function: str
    """The function's dotted name within its module."""
    position: int
    """Its position among the arguments. For a method, the instance counts too."""
    keyword: str
    flags: int
    expands: bool = False
    """Whether the function itself understands `~` and `file://`."""


_OPENCV_KINDS = ("", "multi", "animation", "WithMetadata")
_POLARS_FORMATS = ("avro", "csv", "ipc", "ipc_stream", "json", "ndjson", "parquet")
PATH_PARAMETERS = {
    "torch": [
        PathParameter("_C.PyTorchFileWriter.__init__", 1, "", REPLACE),
        PathParameter("_C.PyTorchFileReader.__init__", 1, "", READ),
        PathParameter("_C.ScriptModule.save", 1, "filename", REPLACE),
        PathParameter("_C.ScriptModule._save_for_mobile", 1, "filename", REPLACE),
        PathParameter("_C.ScriptFunction.save", 1, "filename", REPLACE),
        PathParameter("_C.import_ir_module", 1, "", READ),
        PathParameter("_C._save_jit_module", 1, "", REPLACE),
        PathParameter("_C._save_mobile_module", 1, "", REPLACE),
        PathParameter("_C._save_parameters", 1, "", REPLACE),
        PathParameter("_C._backport_for_mobile", 1, "", REPLACE),
        PathParameter("_C._backport_for_mobile_from_buffer", 1, "", REPLACE),
        PathParameter("_C._load_jit_module_from_file", 0, "", READ),
        PathParameter("_C._load_for_lite_interpreter", 0, "", READ),
        PathParameter("_C._profiler._add_execution_trace_observer", 0, "output_file_name", REPLACE),
        PathParameter("_C._autograd._ProfilerResult.save", 1, "", REPLACE),
        PathParameter("_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATE),
    ],
    "torchvision.io.image": [
        PathParameter("read_file", 0, "path", READ),
        PathParameter("write_file", 0, "filename", REPLACE),
    ],
    "safetensors": [
        PathParameter("serialize_file", 1, "filename", REPLACE),
        PathParameter("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        PathParameter("Tokenizer.save", 1, "path", REPLACE),
        PathParameter("Tokenizer.train", 1, "files", READ),
        PathParameter("Tokenizer.from_file", 0, "path", READ),
    ],
    "cv2": [
        *(PathParameter(f"imread{kind}", 0, "filename", READ) for kind in _OPENCV_KINDS),
        *(PathParameter(f"imwrite{kind}", 0, "filename", REPLACE) for kind in _OPENCV_KINDS),
        PathParameter("VideoCapture.__init__", 1, "filename", READ),
        PathParameter("VideoCapture.open", 1, "filename", READ),
        PathParameter("VideoWriter.__init__", 1, "filename", REPLACE),
        PathParameter("VideoWriter.open", 1, "filename", REPLACE),
    ],
    "polars": [
        *(PathParameter(f"DataFrame.write_{kind}", 1, "file", REPLACE) for kind in _POLARS_FORMATS),
        *(PathParameter(f"LazyFrame.sink_{kind}", 1, "path", REPLACE) for kind in _POLARS_FORMATS),
        *(PathParameter(f"read_{kind}", 0, "source", LIST) for kind in _POLARS_FORMATS),
        *(PathParameter(f"scan_{kind}", 0, "source", LIST) for kind in _POLARS_FORMATS),
        PathParameter("PartitionBy.__init__", 1, "base_path", FILL),
    ],
    "pyarrow": [
        PathParameter("create_memory_map", 0, "path", REPLACE),
        PathParameter("input_stream", 0, "source", READ),
        PathParameter("output_stream", 0, "source", REPLACE),
    ],
    "pyarrow.csv": [
        PathParameter("read_csv", 0, "input_file", READ),
        PathParameter("open_csv", 0, "input_file", READ),
        PathParameter("write_csv", 1, "output_file", REPLACE),
    ],
    "pyarrow.dataset": [PathParameter("dataset", 0, "source", LIST)],
    "pyarrow.feather": [
        PathParameter("read_table", 0, "source", READ),
        PathParameter("write_feather", 1, "dest", REPLACE),
    ],
    "pyarrow.ipc": [
        PathParameter("RecordBatchFileWriter.__init__", 1, "sink", REPLACE),
        PathParameter("RecordBatchStreamWriter.__init__", 1, "sink", REPLACE),
        PathParameter("RecordBatchFileReader.__init__", 1, "source", READ),
        PathParameter("RecordBatchStreamReader.__init__", 1, "source", READ),
    ],
    "pyarrow.json": [PathParameter("read_json", 0, "input_file", READ)],
    "pyarrow.parquet": [
        PathParameter("ParquetWriter.__init__", 1, "where", REPLACE),
        PathParameter("write_metadata", 1, "where", REPLACE),
        PathParameter("read_metadata", 0, "where", READ),
        PathParameter("read_schema", 0, "where", READ),
        PathParameter("ParquetFile.__init__", 1, "source", READ),
        PathParameter("ParquetDataset.__init__", 1, "path_or_paths", LIST),
    ],
    "scipy.io._fast_matrix_market._fmm_core": [
        PathParameter("open_read_file", 0, "", READ),
        PathParameter("open_write_file", 0, "", REPLACE),
    ],
    "readline": [
        PathParameter("read_history_file", 0, "", READ),
        PathParameter("write_history_file", 0, "", REPLACE),
        PathParameter("append_history_file", 1, "", UPDATE),
    ],
    "h5py": [PathParameter("h5f.is_hdf5", 0, "name", READ)],
}
