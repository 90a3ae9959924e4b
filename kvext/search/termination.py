"""The one piece of a generator that other threads may touch while it runs."""


class TerminatedError(RuntimeError):
    pass


class Termination:
    def __init__(self) -> None:
        self.is_set = False

    def check(self) -> None:
        if self.is_set:
            raise TerminatedError(
                "the session is terminated: set terminate_session to '0' to resume"
            )
