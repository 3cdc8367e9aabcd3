"""Monitors scripted services for weeks, and says what was named, how soon, and what was kept."""

import click
import msgspec
import numpy as np
from scripted_service import DAY, HOUR, Life, innocent_lines, leak, monitor

from leakhunt._internal.model.units import MIB, format_duration, format_size

# No whole part of a day, so that the looks fall at every time of day in turn.
_QUIET_LOOK_SECONDS = 2.3 * HOUR
# Each leak has its rate in bytes a second, its length, and the seconds between looks meanwhile.
_LEAKS = {"1 MiB a minute": (MIB / 60, 600, 10), "1 MiB an hour": (MIB / HOUR, DAY, 600)}


def describe_kept(life: Life) -> str:
    stored_bytes = len(msgspec.json.encode(life.kept))
    return f"{life.checkpoints} checkpoints, {format_size(stored_bytes)} of recordings"


def with_no_leak(days: float, seed: int) -> None:
    generator = np.random.default_rng(seed)
    first_day = np.geomspace(20, DAY, 100)
    looks = [*first_day, *np.arange(DAY + _QUIET_LOOK_SECONDS, days * DAY, _QUIET_LOOK_SECONDS)]
    life = monitor(
        innocent_lines(days, generator), [it for it in looks if it < days * DAY], generator
    )
    alarms = [
        f"{it.text} from {format_duration(it.opened_at)} to {format_duration(it.closed_at or 0)}"
        for it in life.leaks
    ]
    click.echo(f"no leak, {days:g} days: alarms {alarms}; {describe_kept(life)}")


def with_leak(name: str, day: float, seed: int) -> None:
    (rate, seconds, step), generator = _LEAKS[name], np.random.default_rng(seed)
    began = day * DAY + generator.uniform(0, min(1, day) * DAY)
    ended = began + seconds
    looks = [*np.arange(began + step, ended, step), *(ended + np.geomspace(step, 4 * seconds, 40))]
    lines = [*innocent_lines(looks[-1] / DAY, generator), leak(rate, began, ended)]
    life = monitor(lines, looks, generator)
    outcomes = [
        f"{it.text}, named after {format_duration(it.opened_at - began)}, "
        + (f"closed {it.closed_at - ended:,.0f} s after it ended" if it.closed_at else "open")
        for it in life.leaks
    ]
    click.echo(f"{name} from day {day:g}: {outcomes}; {describe_kept(life)}")


@click.command(help=__doc__)
@click.option("--days", default=60.0)
@click.option("--seeds", default=2)
def main(days: float, seeds: int) -> None:
    for seed in range(seeds):
        with_no_leak(days, seed)
        for name in _LEAKS:
            for day in (0.01, days / 2, days):
                with_leak(name, day, seed)


if __name__ == "__main__":
    main()
