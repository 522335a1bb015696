"""The one error of this package."""


class CheckpointError(Exception):
    """Everything found wrong with a checkpoint, one complete sentence each."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
