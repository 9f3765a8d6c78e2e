"""The files to which this process may have written what a later read does not see.

Samples that then fail or differ are no finding. It runs in a session and in every Python that the
session starts.
"""

mapped_privately: set[str] = set()
"""On Linux, the names of the large files in whose maps this process keeps its changes to itself."""
not_appended_to: set[str] = set()
"""The names of the large files whose new lines were dropped."""
copied_for_update: set[str] = set()
"""The names of the files that were copied. A map that was made before still shows the original."""
