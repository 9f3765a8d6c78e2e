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
    assert "<svg" in timed["text/html"] and "Use: num_workers=" in timed["text/plain"]
