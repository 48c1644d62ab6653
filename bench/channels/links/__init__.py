"""The Python contenders, each a one-way link between two processes."""
