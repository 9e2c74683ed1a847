"""What every tokenizer may raise."""


class TooManyTokens(Exception):
    def __init__(self, count: int) -> None:
        self.count = count
