import nbformat
from nbclient import NotebookClient

from tests.support import ROOT


def test_example_notebook_runs_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "example.ipynb", as_version=4)
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
    in_cell, in_module, timed = (
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.output_type == "execute_result"
    )
    assert "error[unloadable] dataset pickles" in in_cell["text/plain"]
    assert "%%writefile" in in_cell["text/html"] and "earlier cells" in in_cell["text/html"]
    assert "Works under fork and spawn" in in_module["text/html"]
    assert "<svg" in timed["text/html"] and ": num_workers=" in timed["text/plain"]


INTERRUPTED = """
import os, signal, threading, loaderdoctor
from fixtures.workloads import steady
threading.Timer(4, os.kill, (os.getpid(), signal.SIGINT)).start()
loaderdoctor.bench(steady(0.01), device="cpu")
"""


def test_interrupt_shows_the_partial_report_and_no_traceback():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(INTERRUPTED)])
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": ROOT}}).execute()
    *_, shown, error = notebook.cells[0].outputs
    assert "Interrupted" in shown.data["text/html"]
    assert error.traceback == ["KeyboardInterrupt"]
