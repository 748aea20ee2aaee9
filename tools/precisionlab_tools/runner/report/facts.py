"""Looking up what a run measured, on which card, and where in its pages a topic is explained."""

import re
from dataclasses import dataclass
from typing import Literal

from precisionlab import text
from precisionlab.bench.gpus import has_tensor_cores

from ..manifest import Manifest, NotebookResult
from ..records import Headline

# The fastest arithmetic that a device has hardware for. "fp32" is a GPU without tensor cores.
DeviceClass = Literal["cpu", "fp32", "fp16", "bf16"]

_FRAGILE_MODEL = "pythia-14m"
_OUTLIER_NOTE = "Pythia-14M is an outlier, unusually sensitive to rounding"


@dataclass(frozen=True)
class ShownHeadline:
    """A headline, with all that has to be said wherever its value is shown."""

    notebook: str
    result: NotebookResult
    headline: Headline
    names_device: bool  # the folder holds results from several devices

    @property
    def value(self) -> str:
        """The value with its unit. A rise in perplexity gets its plus sign."""
        written = text.quantity(self.headline.value, self.headline.unit)
        if self.headline.value > 0 and self.headline.key.startswith("lm.perplexity_change"):
            return f"+{written}"
        return written

    @property
    def certainty(self) -> str:
        """How the value was obtained, and its interval if that shows in three digits."""
        low = text.number(self.headline.low)
        high = text.number(self.headline.high)
        if low == high:
            return self.headline.kind
        return f"{self.headline.kind}, 95% interval {low} to {high}"

    @property
    def conditions(self) -> list[str]:
        """The recorded conditions, and the device if the folder has more than one."""
        conditions = [self.headline.conditions] if self.headline.conditions else []
        if self.names_device:
            conditions.append(f"on {self.result.device_name}")
        return conditions

    @property
    def is_undersized(self) -> bool:
        """Whether this is a speed from a notebook that had to shrink so far that it features none of its speeds."""
        has_shrunk = any(skip.shrunk_to is not None for skip in self.result.skips)
        features_a_speed = any(each.featured and each.measures == "speed" for each in self.result.headlines)
        return self.headline.measures == "speed" and has_shrunk and not features_a_speed

    @property
    def outlier_note(self) -> str:
        """A warning if the value comes from the fragile language model, and otherwise nothing."""
        if self.headline.key.startswith("lm.") and self.headline.key.endswith("_fragile"):
            return _OUTLIER_NOTE
        # These keys serve any model. Its name is among the conditions, or in format 1 among the parameters.
        serves_any_model = self.headline.key.startswith(("audit.perplexity_change", "lm.perplexity_delta"))
        names_the_model = self.headline.conditions or str(self.result.parameters.get("model"))
        if serves_any_model and _FRAGILE_MODEL in names_the_model.lower():
            return _OUTLIER_NOTE
        return ""


@dataclass(frozen=True)
class SectionLink:
    """A place in a notebook's page. Without an `anchor`, it is the page's top."""

    notebook: str
    title: str
    anchor: str


class RunFacts:
    """What the front page may say about a results folder."""

    def __init__(self, manifest: Manifest) -> None:
        self.results = manifest.results
        # A failed attempt stands for its notebook only if there is no result to show.
        self.attempts = [self.results.get(name, entry) for name, entry in manifest.notebooks.items()]
        self.devices = list(dict.fromkeys(attempt.device_name for attempt in self.attempts))
        self.headlines = [
            ShownHeadline(name, result, headline, names_device=len(self.devices) > 1)
            for name, result in self.results.items()
            for headline in result.headlines
        ]

    def find(self, key: str) -> ShownHeadline | None:
        """Return the headline of this key, unless it is undersized. A key that ends in _N takes the largest size."""
        return _with_key(key, [shown for shown in self.headlines if not shown.is_undersized])

    def has_undersized(self, keys: list[str]) -> bool:
        """Tell whether `find` passes over a headline of any of these keys, because its notebook had to shrink."""
        undersized = [shown for shown in self.headlines if shown.is_undersized]
        return any(_with_key(key, undersized) for key in keys)

    def find_all(self, keys: list[str]) -> list[ShownHeadline]:
        """Return the headlines of those keys that the run recorded."""
        return [shown for key in keys if (shown := self.find(key))]

    def link(self, place: str) -> SectionLink | None:
        """Resolve a place such as "03 switches". Return None if that notebook has no page in the folder."""
        number, _, section_name = place.partition(" ")
        for name, result in self.results.items():
            if has_number(name, number):
                for section in result.sections:
                    if section.name == section_name:
                        return SectionLink(name, section.title, section.anchor)
                return SectionLink(name, result.title, "")
        return None

    def advised_device(self) -> tuple[str, DeviceClass]:
        """Return the name and class of the device that advice has to suit: the oldest GPU, or else the CPU."""
        gpus = [(_capability(each.hardware.get("capability")), each.device_name) for each in self.attempts]
        gpus = [(capability, name) for capability, name in gpus if capability[0]]
        if not gpus:
            return next(iter(self.devices), "a CPU"), "cpu"
        capability, name = min(gpus, key=lambda gpu: (has_tensor_cores(gpu[1], gpu[0]), gpu))
        if not has_tensor_cores(name, capability):
            return name, "fp32"
        return name, "bf16" if capability >= (8, 0) else "fp16"


def has_number(notebook: str, number: str) -> bool:
    """Tell whether a notebook's name, such as 03_tf32, has this number in the suite."""
    return notebook.startswith(f"{number}_")


def _with_key(key: str, headlines: list[ShownHeadline]) -> ShownHeadline | None:
    if not key.endswith("_N"):
        return next((shown for shown in headlines if shown.headline.key == key), None)
    pattern = re.compile(re.escape(key.removesuffix("N")) + r"(\d{1,9})")
    by_size = {int(size[1]): shown for shown in headlines if (size := pattern.fullmatch(shown.headline.key))}
    return by_size[max(by_size)] if by_size else None


def _capability(recorded: object) -> tuple[int, int]:
    """Read a compute capability such as "9.0". Anything else gives (0, 0)."""
    numbers = re.match(r"(\d{1,3})(?:\.(\d{1,3}))?", str(recorded))
    return (int(numbers[1]), int(numbers[2] or 0)) if numbers else (0, 0)
