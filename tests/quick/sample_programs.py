"""Pieces of the small programs that the search for stale state is tried on."""

DATA = """
{top}
class Rows(Base):
    def __getitem__(self, index):
        return {read}
    {method}
{bottom}
"""
GUARD = "if __name__ == '__main__': "


def in_training(line):
    return f"def train(rows):\n    {line}"
