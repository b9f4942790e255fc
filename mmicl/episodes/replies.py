"""What a model wrote, and whether it had finished."""


class CutReply(str):
    """A reply that reached its limit of tokens before its end. A whole one is a plain `str`."""
