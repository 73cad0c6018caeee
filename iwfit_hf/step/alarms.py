"""Checks whose outcome lies on the device, where reading it would stall the step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..messages import warn


class Alarms:
    """A finding is one number, which is 0 if all is well. The first other one goes to its check's `react`, once."""

    def __init__(self) -> None:
        self.eager = True  # in a run's first steps, findings are read at once
        self._waiting: dict[str, tuple[Tensor, Callable[[float], None]]] = {}
        self._gone_off: set[str] = set()

    def check(self, name: str, finding: Tensor, react: Callable[[float], None]) -> None:
        if name in self._gone_off:
            return
        if name in self._waiting:
            earlier = self._waiting[name][0]
            finding = torch.where(earlier != 0, earlier, finding)
        self._waiting[name] = finding, react
        if self.eager:
            self.read()

    def warn_if(self, condition: Tensor, message: str) -> None:
        self.check(message, condition, lambda _: warn(message))

    def read(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for name, (finding, react) in waiting.items():
            if value := finding.item():
                self._gone_off.add(name)
                react(value)
