"""Why a server cannot start."""

from shard_proto.child import EXIT_CONFIG


class StartError(Exception):
    """One or more problems, each a sentence that says what is wrong and what to do."""

    def __init__(self, *problems: str, exit_code: int = EXIT_CONFIG) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
        self.exit_code = exit_code
