"""After the measurement, runs a scenario on the inputs that the supervisor chooses."""

from collections.abc import Iterator
from typing import Any

from .channel import END_OF_TRIALS, Channel, trial_name
from .drivers import Driver, ScenarioError
from .messages import Tried
from .scenario import Scenario
from .unpatched import real


class TrialRunner:
    def __init__(self, channel: Channel, scenario: Scenario, driver: Driver, state: Any) -> None:
        self._channel, self._scenario, self._driver, self._state = channel, scenario, driver, state
        self._done_count = 0
        self._cycle = 0

    def _errors(self) -> int:
        replies = self._scenario.replies
        return int(replies.tally["errors"]) if replies else 0

    def _iterations(self, inputs: list[int], rows: list[Any]) -> Iterator[int]:
        """Yield an iteration for each input. No number is used twice, as in the soak."""
        for number in inputs:
            if self._channel.has(END_OF_TRIALS):
                break
            self._cycle += 1
            errors, began_ns = self._errors(), real.monotonic_ns()
            yield self._cycle * self._scenario.input_count + number
            rows.append((number, began_ns, real.monotonic_ns(), self._errors() > errors))
        yield -1

    def run_if_asked(self, iterations_begun: int) -> None:
        channel, name = self._channel, trial_name(self._done_count)
        if not (self._scenario.input_count and channel.has(name)):
            return
        self._done_count += 1
        self._cycle = max(self._cycle, iterations_begun // self._scenario.input_count)
        self._scenario.before_trials()
        rows: list[Any] = []
        try:
            self._driver.run_chosen(
                self._state, self._iterations(channel.receive(name), rows).__next__
            )
        except ScenarioError:
            channel.send(Tried(None))
        else:
            channel.send(Tried(rows))
