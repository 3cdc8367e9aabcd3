"""Sizes, durations and counts: as people type them, and as they are shown."""

import re
import time
from decimal import Decimal

from ..errors import UsageError
from .domains import DOMAINS, Kind, Unit

KIB, MIB = 1 << 10, 1 << 20

_NUMBER = r"\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+"
# Groups are allowed only in whole numbers: with a decimal comma, 1,024MB is about 1 MB.
_GROUPED = r"[1-9]\d{0,2}(?:[,\s]\d{3})+"
_COUNT_UNITS = {"": 1, "k": 1000, "K": 1000, "M": 1000**2}  # 10m is more likely ten minutes
# The probe counts in 64 bits, and time in nanoseconds. A larger size or time means no limit.
_LARGEST = 2**62
_LONGEST_SECONDS = 1e9
_PER = re.compile(r"/|\s(?:per|an?)\s", re.IGNORECASE)
_ITERATION_NAMES = ("it", "iter", "iteration", "req", "request")
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _SIZE_UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
    _SIZE_UNITS[f"{_prefix}i"] = 1024**_power  # as Kubernetes writes it
_TIME_UNITS = {
    name: seconds
    for seconds, names in (
        (1e-9, "ns"),
        (1e-6, "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s"),
        (1e-3, "ms msec millisecond milliseconds"),
        (1.0, "s sec secs second seconds"),
        (60.0, "m min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "d day days"),
    )
    for name in names.split()
}


def _ungrouped(text: str) -> str:
    return re.sub(r"(?<=\d)[,\s](?=\d)", "", text)


def parse_size(text: str) -> float:
    spelt = text.strip().lower()
    if re.fullmatch(rf"{_GROUPED}\s*(b|bytes)?", spelt):
        spelt = _ungrouped(spelt)
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", spelt)
    if match and match[2] in _SIZE_UNITS:
        return min(float(_LARGEST), float(match[1]) * _SIZE_UNITS[match[2]])
    if match and f"{match[2]}ib" in _SIZE_UNITS:
        # Docker reads 2G as 2 GiB and Kubernetes as 2 GB, so neither can be assumed.
        number, prefix = match[1], match[2].upper()
        raise UsageError(f"{text!r} is ambiguous. Write {number}{prefix}B or {number}{prefix}iB.")
    raise UsageError(f"{text!r} is not a size. Write it like 64B, 1.5MB or 2GiB.")


def parse_memory_limit(text: str) -> int:
    if (limit_bytes := int(parse_size(text))) < MIB:
        raise UsageError(f"{text!r} is too little for any process. Give a size such as 2GiB.")
    return limit_bytes


def parse_duration(text: str) -> float:
    # With two parts, a clock's 1:30 could be minutes or hours.
    spelt = re.sub(r"^(\d+):([0-5]\d):([0-5]\d)$", r"\1h\2m\3s", text.strip().lower())
    part = rf"({_NUMBER})\s*([^\W\d_]+)\s*"
    if re.fullmatch(_NUMBER, spelt):
        raise UsageError(f"{text!r} has no unit. Write {spelt}s, {spelt}m or {spelt}h.")
    parts = re.findall(part, spelt) if re.fullmatch(f"(?:{part})+", spelt) else []
    if not parts or any(unit not in _TIME_UNITS for _, unit in parts):
        raise UsageError(f"{text!r} is not a duration. Write it like 90s, 10m or 1h30m.")
    seconds = sum(float(number) * _TIME_UNITS[unit] for number, unit in parts)
    if not seconds:
        raise UsageError(f"{text!r} is no time at all. Give a duration such as 30s.")
    return min(_LONGEST_SECONDS, seconds)


def parse_rate(text: str) -> tuple[float | None, float | None]:
    """Return bytes an iteration and bytes an hour. The one that the text does not give is None."""
    size, *periods = (part.strip() for part in _PER.split(text, maxsplit=1))
    if not periods or periods[0].lower() in _ITERATION_NAMES:
        return parse_size(size), None
    try:
        seconds = _TIME_UNITS.get(periods[0].lower()) or parse_duration(periods[0])
    except UsageError:
        remedy = "Write 64B for an iteration, or 10MiB/h."
        raise UsageError(f"{text!r} is not a rate. {remedy}") from None
    return None, parse_size(size) * 3600 / seconds


def parse_count(text: str) -> int:
    spelt = _ungrouped(text.strip()) if re.fullmatch(_GROUPED, text.strip()) else text.strip()
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]?)", spelt, re.IGNORECASE)
    # 10.000 is ten thousand in half of the world and ten in the other.
    if match and match[2] in _COUNT_UNITS and not re.fullmatch(r"\d+\.\d*", spelt):
        count = Decimal(match[1]) * _COUNT_UNITS[match[2]]  # as floats, 1.005k would not be whole
        if count > _LARGEST:
            raise UsageError(f"{text!r} is too large. Check its digits and its unit.")
        if count == int(count):
            return int(count)
    raise UsageError(f"{text!r} is not a whole number. Write it like 10000, 10_000 or 10k.")


def parse_percentage(text: str) -> float:
    """Return 0.05 for 5%. The sign is required, since 0.5 could be half or half a percent."""
    if match := re.fullmatch(rf"({_NUMBER})\s*%", text.strip()):
        return float(match[1]) / 100
    raise UsageError(f"{text!r} is not a percentage. Write it like 5%.")


def format_number(value: float) -> str:
    """Format a number with three significant digits, and never an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):.9f}".rstrip("0").rstrip(".")


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{format_number(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{format_number(size_bytes)} TiB"


def format_in(unit: Unit, amount: float) -> str:
    if unit == "bytes":
        return format_size(amount)
    number = format_number(amount)
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}"


def format_amount(kind: Kind, amount: float) -> str:
    return format_in(DOMAINS[kind].unit, amount)


def format_duration(seconds: float) -> str:
    for limit, unit_seconds, unit in (
        (1e-6, 1e-9, "ns"),
        (1e-3, 1e-6, "µs"),
        (1, 1e-3, "ms"),
        (120, 1, "s"),
        (2 * 3600, 60, "min"),
        (2 * 86400, 3600, "h"),
        (730 * 86400, 86400, "days"),
    ):
        if seconds < limit:
            return f"{format_number(seconds / unit_seconds)} {unit}" if seconds else "0 s"
    return f"{format_number(seconds / (365 * 86400))} years"


def format_moment(seconds_since_1970: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds_since_1970))
